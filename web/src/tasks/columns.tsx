// Defines how a task appears in a table.

import { Reason, type Task, TaskState } from "@proto/task_pb";
import type { JSX } from "preact";
import { useNow } from "../live/timers";
import { ID_PATTERN, formatDuration, formatEnumName, formatTime, shortId } from "../ui/format";
import type { Column } from "../ui/table";
import { WAITING_STATES, kindTitle, runTimeMs, taskGpus, taskTitle } from "./facts";

export function StateBadge({ state, reason }: { state: TaskState; reason?: Reason }): JSX.Element {
  const title = reason === Reason.STOPPED_EARLY ? "Stopped early" : formatEnumName(TaskState[state]);
  return <span class={`badge ${TaskState[state].toLowerCase()}`}>{title}</span>;
}

export function TaskLink({ task }: { task: { id: string; name: string } }): JSX.Element {
  return (
    <a class="name" href={`/tasks/${task.id}`} title={task.name}>
      {taskTitle(task)}
    </a>
  );
}

export function RunTime({ task }: { task: Task }): JSX.Element {
  const milliseconds = runTimeMs(task, useNow());
  return <>{milliseconds === undefined ? "" : formatDuration(milliseconds)}</>;
}

/** Returns why a task waits or has failed. The state says enough about any other task. */
function statusText(task: Task): string {
  const needsText = [...WAITING_STATES, TaskState.STARTING, TaskState.FAILED].includes(task.state);
  return needsText ? (task.explanation?.summary || task.message).replace(ID_PATTERN, shortId) : "";
}

export const taskColumns = {
  name: { title: "Name", cell: (task) => <TaskLink task={task} /> },
  id: { title: "Id", style: "detail", cell: (task) => <code class="muted">{shortId(task.id)}</code> },
  state: { title: "State", cell: (task) => <StateBadge state={task.state} reason={task.reason} /> },
  kind: { title: "Kind", style: "detail", cell: (task) => kindTitle(task.kind) },
  owner: { title: "Owner", style: "detail", cell: (task) => task.owner },
  virtualCluster: { title: "Team", style: "detail", cell: (task) => task.virtualCluster },
  gpus: { title: "GPUs", style: "number", cell: (task) => taskGpus(task) || "" },
  priority: { title: "Priority", style: "number detail", cell: (task) => task.priority },
  submitted: { title: "Submitted", style: "number detail", cell: (task) => formatTime(task.createTime) },
  runTime: { title: "Run time", style: "number detail", cell: (task) => <RunTime task={task} /> },
  status: {
    title: "Details",
    style: "text detail",
    cell: (task) => (
      <span class="muted one-line" title={statusText(task)}>
        {statusText(task)}
      </span>
    ),
  },
} satisfies Record<string, Column<Task>>;
