// Shows how well a task is doing: how its time divides, what its replicas do and use, and what a stall has recorded.

import { type Duration, type Timestamp, durationMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { Reason, ReplicaState, type Task, TaskKind, TaskState } from "@proto/task_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { Meter } from "../../charts/meter";
import { useNow } from "../../live/timers";
import { formatBytes, formatDuration, formatGpuUtilization, formatTime, sum } from "../../ui/format";
import { Card, CodeBlock, Empty } from "../../ui/layout";
import { ShowMore, Table } from "../../ui/table";

const REPLICAS_PER_STEP = 16;

/** Returns the milliseconds that the task has spent in each phase until `now`. `running` does not include `lost`. */
function timeByPhase({ timeSpent, state }: Task, now: number) {
  const sinceUpdate = timeSpent?.updateTime ? Math.max(0, now - timestampMs(timeSpent.updateTime)) : 0;
  const total = (stored: Duration | undefined, ...states: TaskState[]): number =>
    (stored ? durationMs(stored) : 0) + (states.includes(state) ? sinceUpdate : 0);
  const lost = total(timeSpent?.lost);
  return {
    waiting: total(timeSpent?.waiting, TaskState.UNAPPROVED, TaskState.QUEUED),
    starting: total(timeSpent?.starting, TaskState.STARTING),
    running: Math.max(0, total(timeSpent?.running, TaskState.RUNNING) - lost),
    lost,
    stopping: total(timeSpent?.stopping, TaskState.STOPPING),
    paused: total(timeSpent?.paused, TaskState.PAUSED),
  };
}

function TimeSpent({ task }: { task: Task }): JSX.Element {
  const { waiting, starting, running, lost, stopping, paused } = timeByPhase(task, useNow());
  const phases = Object.entries({
    Waiting: waiting,
    Starting: starting,
    Running: running,
    "Lost since a checkpoint": lost,
    Stopping: stopping,
    Paused: paused,
  }).filter(([, milliseconds]) => milliseconds > 0);
  const total = sum(phases.map(([, milliseconds]) => milliseconds));
  const onNodes = starting + running + lost + stopping;
  const goodput = task.kind === TaskKind.JOB && running + lost > 0 && (
    <span>
      Goodput <strong>{((100 * running) / onNodes).toFixed(1)}%</strong> of the time on its nodes
    </span>
  );
  return (
    <Card title="Time" tools={goodput}>
      {phases.length === 0 && <Empty>The task's time was not recorded.</Empty>}
      <ul class="meters">
        {phases.map(([name, milliseconds]) => (
          <li key={name}>
            <span>{name}</span>
            <strong>{formatDuration(milliseconds)}</strong>
            <Meter used={milliseconds} capacity={total} />
          </li>
        ))}
      </ul>
    </Card>
  );
}

function RunningReplicas({ task }: { task: Task }): JSX.Element {
  const now = useNow();
  const [rowLimit, setRowLimit] = useState(REPLICAS_PER_STEP);
  const replicas = task.attempts.at(-1)?.replicas.filter(({ state }) => state === ReplicaState.RUNNING) ?? [];
  const age = (time: Timestamp | undefined) => time && `${formatDuration(now - timestampMs(time))} ago`;
  const hasGpuUsage = replicas.some(({ usage }) => usage?.gpus);
  const hasCpuUsage = replicas.some(({ usage }) => usage?.cpuMillicores !== undefined);
  return (
    <Card title="Running replicas">
      <Table
        label="Running replicas"
        rows={replicas.slice(0, rowLimit)}
        keyOf={({ name }) => name}
        empty="No replica is running."
        columns={[
          { title: "Replica", cell: ({ name }) => name },
          { title: "Node", style: "detail", cell: ({ node }) => node },
          { title: "Last output", style: "number", cell: ({ lastOutputTime }) => age(lastOutputTime) },
          { title: "Step", style: "number detail", cell: ({ lastStep }) => lastStep?.toString() },
          { title: "Last step", style: "number", cell: ({ lastStepTime }) => age(lastStepTime) },
          hasGpuUsage && {
            title: "GPU utilization",
            style: "number",
            cell: ({ usage }) => formatGpuUtilization(usage),
          },
          hasGpuUsage && {
            title: "GPU memory",
            style: "number detail",
            cell: ({ usage }) => (usage?.gpus ? formatBytes(usage.gpuMemoryBytes) : ""),
          },
          hasCpuUsage && {
            title: "CPU",
            style: "number detail",
            cell: ({ usage }) =>
              usage?.cpuMillicores === undefined ? "" : (Number(usage.cpuMillicores) / 1000).toFixed(2),
          },
          hasCpuUsage && {
            title: "Memory",
            style: "number detail",
            cell: ({ usage }) => (usage?.memoryBytes === undefined ? "" : formatBytes(usage.memoryBytes)),
          },
        ]}
      />
      {replicas.length > rowLimit && <ShowMore onClick={() => setRowLimit(rowLimit * 4)} />}
    </Card>
  );
}

function NewestStall({ task }: { task: Task }): JSX.Element | null {
  const attempt = task.attempts.findLast(({ reason }) => reason === Reason.STALLED);
  if (!attempt) return null;
  return (
    <Card title={`The stall of attempt ${attempt.number}`}>
      <p>{attempt.message}</p>
      {attempt.replicas
        .filter(({ stacks }) => stacks)
        .map(({ name, stacks }) => (
          <CodeBlock key={name} text={`The processes of ${name}:\n${stacks}`} />
        ))}
    </Card>
  );
}

export function HealthTab({ task }: { task: Task }): JSX.Element {
  return (
    <>
      <TimeSpent task={task} />
      <RunningReplicas task={task} />
      <NewestStall task={task} />
    </>
  );
}

export function IdleGpuWarning({ task }: { task: Task }): JSX.Element | null {
  if (!task.gpuIdleTime || task.state !== TaskState.RUNNING) return null;
  return (
    <p class="callout">
      The task's GPUs have been idle since {formatTime(task.gpuIdleTime)}. Unless they are used, the task may have to
      give them up to a task that waits for them.
    </p>
  );
}
