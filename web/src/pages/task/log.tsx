// Shows a task's log, with its filters and its search.

import type { Task } from "@proto/task_pb";
import type { LogMatch } from "@proto/task_service_pb";
import type { JSX } from "preact";
import { api } from "../../api/clients";
import type { Listing } from "../../api/pages";
import { setUrlParameters, useUrl } from "../../live/location";
import { useDebouncedText } from "../../live/timers";
import { useQuery } from "../../live/use-query";
import { ColouredText } from "../../log/coloured-text";
import type { LogLine } from "../../log/lines";
import { LogViewer } from "../../log/viewer";
import type { LogSelection } from "../../log/window";
import { type Choice, type Field, Fields, choicesOf, optionalNumber } from "../../ui/fields";
import { formatCount } from "../../ui/format";
import { Loaded } from "../../ui/layout";

async function searchLog(selection: LogSelection, text: string, signal: AbortSignal): Promise<Listing<LogMatch>> {
  const found: Listing<LogMatch> = { items: [], hasMore: false };
  for await (const { matches, hasMore } of api.tasks.searchLog({ ...selection, text }, { signal })) {
    found.items.push(...matches);
    found.hasMore = hasMore;
  }
  return found;
}

function SearchResults({
  selection,
  text,
  markedCursor,
}: {
  selection: LogSelection;
  text: string;
  markedCursor?: number;
}): JSX.Element {
  const found = useQuery([selection, text], (signal) => searchLog(selection, text, signal), { loadsOnce: true });
  return (
    <Loaded query={found}>
      {({ items, hasMore }) => (
        <div class="log-matches">
          <p class="muted" role="status">
            {hasMore
              ? `These are the first ${items.length} lines that match.`
              : `The text is in ${formatCount(items.length, "line")}.`}
          </p>
          <ul>
            {items.map(({ cursor, excerpt }) => (
              <li key={cursor}>
                <button
                  aria-current={Number(cursor) === markedCursor}
                  onClick={() => setUrlParameters({ line: cursor })}
                >
                  <ColouredText text={excerpt} />
                </button>
              </li>
            ))}
          </ul>
        </div>
      )}
    </Loaded>
  );
}

export function LogTab({ task }: { task: Task }): JSX.Element {
  const values = Object.fromEntries(useUrl().searchParams);
  const searchText = useDebouncedText(values.search ?? "");
  const selection = { taskId: task.id, replica: values.replica ?? "", attempt: optionalNumber(values.attempt) || 0 };
  const markedCursor = optionalNumber(values.line);

  const latestAttempt = task.attempts.at(-1);
  const replicas = latestAttempt?.replicas.map((replica) => replica.name) ?? [];
  const attempts = Array.from({ length: latestAttempt?.number ?? 0 }, (_, index): Choice => [
    `${index + 1}`,
    `Attempt ${index + 1}`,
  ]);
  const fields: Field[] = [{ name: "search", label: "Search", type: "search", placeholder: "Text in the log" }];
  if (replicas.length > 1)
    fields.push({ name: "replica", label: "Replica", choices: [["", "All"], ...choicesOf(replicas)] });
  if (attempts.length > 1) fields.push({ name: "attempt", label: "Attempt", choices: [["", "All"], ...attempts] });
  fields.push({ name: "reports", label: "Show reports of metrics", type: "checkbox" });

  const labelOf = ({ attempt, replica }: LogLine): string =>
    [attempts.length > 1 && !selection.attempt && `#${attempt}`, replicas.length > 1 && !selection.replica && replica]
      .filter(Boolean)
      .join(" ");
  return (
    <>
      <div class="filters">
        <Fields fields={fields} values={values} onChange={(change) => setUrlParameters({ ...change, line: "" })} />
      </div>
      {searchText && <SearchResults selection={selection} text={searchText} markedCursor={markedCursor} />}
      <LogViewer
        selection={selection}
        markedCursor={markedCursor}
        showsReports={Boolean(values.reports)}
        labelOf={labelOf}
      />
    </>
  );
}
