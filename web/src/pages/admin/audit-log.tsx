// Shows the audit log, newest record first.

import type { AuditRecord } from "@proto/acl_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { useAccount } from "../../account";
import { api } from "../../api/clients";
import { readPages } from "../../api/pages";
import { setUrlParameters, useUrl } from "../../live/location";
import { useDebouncedText } from "../../live/timers";
import { useQuery } from "../../live/use-query";
import { type Field, Fields, choicesOf } from "../../ui/fields";
import { formatEnumName, formatTime } from "../../ui/format";
import { Loaded } from "../../ui/layout";
import { ShowMore, Table } from "../../ui/table";

const ROWS_PER_STEP = 50;

function outcomeCell({ outcome, message }: AuditRecord): JSX.Element {
  return outcome === "OK" ? (
    <>Done</>
  ) : (
    <span class="badge failed" title={message}>
      {formatEnumName(outcome)}
    </span>
  );
}

export function AuditLog(): JSX.Element {
  const { administered } = useAccount();
  const values = Object.fromEntries(useUrl().searchParams);
  const filter = { user: useDebouncedText(values.user ?? ""), virtualCluster: values.team };
  const [rowLimit, setRowLimit] = useState(ROWS_PER_STEP);
  const load = (signal: AbortSignal) =>
    readPages(
      (page) => api.acl.listAuditRecords({ ...page, ...filter }, { signal }),
      (reply) => reply.records,
      rowLimit,
    );
  const records = useQuery([filter, rowLimit], load, { task: false, keepsPreviousData: true });
  const fields: Field[] = [
    { name: "user", label: "User", type: "search", placeholder: "A user's whole name" },
    { name: "team", label: "Team", choices: [["", "All"], ...choicesOf(administered)] },
  ];
  return (
    <>
      <div class="filters">
        <Fields fields={fields} values={values} onChange={setUrlParameters} />
      </div>
      <div class="card">
        <Loaded query={records}>
          {({ items, hasMore }) => (
            <>
              <Table
                label="Audit records"
                rows={items}
                keyOf={(_, index) => String(index)}
                empty="No record matches."
                columns={[
                  { title: "Time", cell: (record) => formatTime(record.time) },
                  { title: "User", cell: (record) => record.user },
                  { title: "Action", cell: (record) => record.action },
                  {
                    title: "Target",
                    style: "text",
                    cell: (record) => <span title={record.detail}>{record.target}</span>,
                  },
                  { title: "Team", style: "detail", cell: (record) => record.virtualCluster },
                  { title: "Outcome", cell: outcomeCell },
                ]}
              />
              {hasMore && <ShowMore onClick={() => setRowLimit(rowLimit * 2)} />}
            </>
          )}
        </Loaded>
      </div>
    </>
  );
}
