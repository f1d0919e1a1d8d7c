// Lists tasks, with filters and an order that are kept in the URL.

import { type Task, TaskKind, TaskOrder, TaskState } from "@proto/task_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { useAccount } from "../account";
import { api } from "../api/clients";
import { type TaskFilterFields, listTasks } from "../api/lists";
import type { Listing } from "../api/pages";
import { setUrlParameters, useUrl } from "../live/location";
import { useDebouncedText } from "../live/timers";
import { useQuery } from "../live/use-query";
import { TaskButtons } from "../tasks/buttons";
import { taskColumns } from "../tasks/columns";
import { ACTIVE_STATES, LIVE_STATES, WAITING_STATES, kindTitle, taskTitle } from "../tasks/facts";
import { type Choice, type Field, type FieldValues, Fields, choicesOf } from "../ui/fields";
import { formatEnumName, sum } from "../ui/format";
import { Loaded, PageHeader } from "../ui/layout";
import { type Column, ShowMore, Table } from "../ui/table";

const ROWS_PER_STEP = 50;
const MAX_ROWS = 1000;
/** The value of the filter `owner` that selects every task that the user can see. */
const ALL_OWNERS = "*";

const STATE_GROUPS: Record<string, TaskState[]> = {
  running: LIVE_STATES,
  waiting: WAITING_STATES,
  unapproved: [TaskState.UNAPPROVED],
  ended: [TaskState.SUCCEEDED, TaskState.FAILED, TaskState.KILLED],
  succeeded: [TaskState.SUCCEEDED],
  failed: [TaskState.FAILED],
};
const KINDS = [TaskKind.JOB, TaskKind.NOTEBOOK, TaskKind.SHELL, TaskKind.TENSORBOARD];
const ORDERS: Record<string, TaskOrder> = {
  name: TaskOrder.NAME,
  gpus: TaskOrder.GPUS,
  priority: TaskOrder.PRIORITY,
  time: TaskOrder.DURATION,
};

/**
 * Reads the filters from the URL's parameters. In the search, `owner:NAME` selects an owner, and `label:KEY=VALUE` a
 * label.
 */
function filterFrom({ search = "", state = "", kind, team, owner, sweep, order = "" }: FieldValues): TaskFilterFields {
  const filter = { labels: {} as Record<string, string>, owner: "" };
  const nameWords = [];
  for (const word of search.split(/\s+/)) {
    const [, key, value] = /^label:([^=]+)=(.*)$/.exec(word) ?? [];
    if (key !== undefined) filter.labels[key] = value ?? "";
    else if (word.startsWith("owner:")) filter.owner = word.slice("owner:".length);
    else nameWords.push(word);
  }
  return {
    ...filter,
    nameContains: nameWords.join(" ").trim(),
    states: Object.hasOwn(STATE_GROUPS, state) ? STATE_GROUPS[state] : [],
    kind: KINDS.find((candidate) => TaskKind[candidate].toLowerCase() === kind),
    virtualCluster: team,
    allOwners: owner === ALL_OWNERS,
    sweepId: sweep,
    order: Object.hasOwn(ORDERS, order) ? ORDERS[order] : undefined,
  };
}

/** Lists the tasks that match. A search that looks like the start of an id also finds the task with that id. */
async function findTasks(filter: TaskFilterFields, limit: number, signal: AbortSignal): Promise<Listing<Task>> {
  const id = /^[0-9a-f]{4}[0-9a-f-]*$/.exec(filter.nameContains ?? "")?.[0];
  const [listing, byId] = await Promise.all([
    listTasks(filter, limit, signal),
    id === undefined ? undefined : api.tasks.getTask({ id }, { signal }).catch(() => undefined),
  ]);
  const task = byId?.task;
  return task && !listing.items.some((other) => other.id === task.id)
    ? { ...listing, items: [task, ...listing.items] }
    : listing;
}

/** Shows a button for each group of states. Only tasks that have not ended are counted, because those are few. */
function StateButtons({ filter, current }: { filter: TaskFilterFields; current: string }): JSX.Element {
  const activeFilter = { ...filter, states: ACTIVE_STATES, order: undefined };
  const counts = useQuery(activeFilter, (signal) => api.tasks.countTasks({ filter: activeFilter }, { signal }), {
    keepsPreviousData: true,
  });
  const countText = (states: TaskState[] = []): string => {
    const matching = counts.data?.counts.filter(({ state }) => states.includes(state)) ?? [];
    if (matching.length === 0) return "";
    return (
      sum(matching.map(({ count }) => count)).toLocaleString("en") +
      (matching.some(({ hasMore }) => hasMore) ? "+" : "")
    );
  };
  return (
    <div class="segments" role="group" aria-label="State">
      {["", ...Object.keys(STATE_GROUPS)].map((group) => (
        <button key={group} aria-pressed={group === current} onClick={() => setUrlParameters({ state: group })}>
          {formatEnumName(group.toUpperCase()) || "All"} <span class="muted">{countText(STATE_GROUPS[group])}</span>
        </button>
      ))}
    </div>
  );
}

function SelectionBar({ tasks }: { tasks: Task[] }): JSX.Element {
  const jobIds = tasks.filter((task) => task.kind === TaskKind.JOB).map((task) => task.id);
  return (
    <>
      <span class="muted">{tasks.length} selected</span>
      {jobIds.length > 1 && (
        <a class="button" href={`/compare?ids=${jobIds.join(",")}`}>
          Compare
        </a>
      )}
      <TaskButtons tasks={tasks} />
    </>
  );
}

export function TasksPage(): JSX.Element {
  const { virtualClusters } = useAccount();
  const values: FieldValues = Object.fromEntries(useUrl().searchParams);
  const filter = filterFrom({ ...values, search: useDebouncedText(values.search ?? "") });
  const [rowLimit, setRowLimit] = useState(ROWS_PER_STEP);
  const [selectedIds, setSelectedIds] = useState<string[]>([]);
  const listing = useQuery([filter, rowLimit], (signal) => findTasks(filter, rowLimit, signal), {
    keepsPreviousData: true,
  });
  const selected = listing.data?.items.filter((task) => selectedIds.includes(task.id)) ?? [];

  const fields: Field[] = [
    { name: "search", label: "Search", type: "search", placeholder: "A name, an id, owner:ana or label:key=value" },
    {
      name: "owner",
      label: "Owner",
      choices: [
        ["", "Me"],
        [ALL_OWNERS, "Everyone"],
      ],
    },
    { name: "team", label: "Team", choices: [["", "All"], ...choicesOf(virtualClusters.map((vc) => vc.name))] },
    {
      name: "kind",
      label: "Kind",
      choices: [["", "All"], ...KINDS.map((kind): Choice => [TaskKind[kind].toLowerCase(), kindTitle(kind)])],
    },
  ];
  const sortedBy = (column: Column<Task>, order: string): Column<Task> => {
    const direction = order === "name" ? "ascending" : "descending";
    return {
      ...column,
      sorting: {
        direction: (values.order ?? "") === order ? direction : undefined,
        onSort: () => setUrlParameters({ order }),
      },
    };
  };
  const showsOwners = filter.allOwners || filter.owner !== "" || Boolean(values.sweep);
  const { name, id, state, kind, owner, virtualCluster, gpus, priority, submitted, runTime, status } = taskColumns;
  const columns = [
    sortedBy(name, "name"),
    id,
    state,
    kind,
    showsOwners && owner,
    virtualCluster,
    sortedBy(gpus, "gpus"),
    sortedBy(priority, "priority"),
    sortedBy(submitted, ""),
    sortedBy(runTime, "time"),
    status,
  ];

  return (
    <>
      <PageHeader title="Tasks">{selected.length > 0 && <SelectionBar tasks={selected} />}</PageHeader>
      <div class="filters">
        <Fields fields={fields} values={values} onChange={setUrlParameters} />
        <StateButtons filter={filter} current={values.state ?? ""} />
        {values.sweep && (
          <button onClick={() => setUrlParameters({ sweep: "" })}>Show tasks outside the sweep too</button>
        )}
      </div>
      <div class="card">
        <Loaded query={listing}>
          {({ items, hasMore }) => (
            <>
              <Table
                label="Tasks"
                rows={items}
                keyOf={(task) => task.id}
                columns={columns}
                selection={{ keys: selectedIds, onChange: setSelectedIds, nameOf: taskTitle }}
                empty={
                  <>
                    No task matches. <a href="/start">Start a task</a>, or change the filters.
                  </>
                }
              />
              {hasMore && rowLimit < MAX_ROWS && (
                <ShowMore onClick={() => setRowLimit(Math.min(rowLimit * 2, MAX_ROWS))} />
              )}
              {hasMore && rowLimit >= MAX_ROWS && (
                <p class="placeholder">More tasks match. Narrow the filters to see them.</p>
              )}
            </>
          )}
        </Loaded>
      </div>
    </>
  );
}
