// Lists sweeps.

import type { Sweep } from "@proto/sweep_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { api } from "../../api/clients";
import { readPages } from "../../api/pages";
import { Meter } from "../../charts/meter";
import { setUrlParameters, useUrl } from "../../live/location";
import { useDebouncedText } from "../../live/timers";
import { useQuery } from "../../live/use-query";
import { taskTitle } from "../../tasks/facts";
import { type Field, Fields } from "../../ui/fields";
import { formatTime } from "../../ui/format";
import { Loaded, PageHeader } from "../../ui/layout";
import { ShowMore, Table } from "../../ui/table";

const ROWS_PER_STEP = 50;
const FIELDS: Field[] = [
  { name: "search", label: "Search", type: "search", placeholder: "A name" },
  {
    name: "owner",
    label: "Owner",
    choices: [
      ["", "Me"],
      ["*", "Everyone"],
    ],
  },
];

export function endedJobCount({ succeeded, failed, killed }: Sweep): number {
  return succeeded + failed + killed;
}

/** Says how many of a sweep's jobs have had each outcome, such as "3 succeeded, 9 not ended". */
export function describeOutcomes(sweep: Sweep): string {
  const { succeeded, stoppedEarly, failed, killed, count } = sweep;
  const counts = {
    succeeded,
    "stopped early": stoppedEarly,
    failed,
    killed: killed - stoppedEarly,
    "not ended": count - endedJobCount(sweep),
  };
  return Object.entries(counts)
    .filter(([, jobs]) => jobs > 0)
    .map(([outcome, jobs]) => `${jobs} ${outcome}`)
    .join(", ");
}

export function SweepsPage(): JSX.Element {
  const values = Object.fromEntries(useUrl().searchParams);
  const filter = { nameContains: useDebouncedText(values.search ?? ""), allOwners: values.owner === "*" };
  const [rowLimit, setRowLimit] = useState(ROWS_PER_STEP);
  const load = (signal: AbortSignal) =>
    readPages(
      (page) => api.jobs.listSweeps({ ...page, filter }, { signal }),
      (reply) => reply.sweeps,
      rowLimit,
    );
  const sweeps = useQuery([filter, rowLimit], load, { keepsPreviousData: true });
  return (
    <>
      <PageHeader title="Sweeps" />
      <div class="filters">
        <Fields fields={FIELDS} values={values} onChange={setUrlParameters} />
      </div>
      <div class="card">
        <Loaded query={sweeps}>
          {({ items, hasMore }) => (
            <>
              <Table
                label="Sweeps"
                rows={items}
                keyOf={(sweep) => sweep.id}
                empty={
                  <>
                    No sweep matches. A spec with a <code>matrix</code> or a <code>search</code> makes a sweep.
                  </>
                }
                columns={[
                  {
                    title: "Name",
                    cell: (sweep) => (
                      <a class="name" href={`/sweeps/${sweep.id}`}>
                        {taskTitle(sweep)}
                      </a>
                    ),
                  },
                  { title: "Owner", style: "detail", cell: (sweep) => sweep.owner },
                  { title: "Team", style: "detail", cell: (sweep) => sweep.virtualCluster },
                  { title: "Submitted", style: "number detail", cell: (sweep) => formatTime(sweep.createTime) },
                  {
                    title: "Progress",
                    style: "detail",
                    cell: (sweep) => <Meter used={endedJobCount(sweep)} capacity={sweep.count} />,
                  },
                  { title: "Jobs", style: "text", cell: describeOutcomes },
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
