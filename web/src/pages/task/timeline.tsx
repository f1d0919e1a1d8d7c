// Shows a task's attempts and replicas on a common axis of time, and the task's events.

import { type Timestamp, timestampMs } from "@bufbuild/protobuf/wkt";
import { type Event, EventType } from "@proto/event_pb";
import { type Attempt, Reason, ReplicaState, type Task } from "@proto/task_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { api } from "../../api/clients";
import { useNow } from "../../live/timers";
import { useQuery } from "../../live/use-query";
import { StateBadge } from "../../tasks/columns";
import { formatDuration, formatEnumName, formatTime } from "../../ui/format";
import { Card, Loaded } from "../../ui/layout";
import { ShowMore, Table } from "../../ui/table";

const MAX_EVENTS = 500;
const REPLICAS_PER_STEP = 16;

/** Returns the task's newest events, newest first. */
async function loadEvents(taskId: string, signal: AbortSignal): Promise<Event[]> {
  const events: Event[] = [];
  for await (const { event } of api.tasks.watchEvents({ taskId, replayOnly: true }, { signal })) {
    if (event && events.push(event) > MAX_EVENTS) events.shift();
  }
  return events.reverse();
}

/** One row of the timeline. The time from `created` to `started` was spent on starting. */
interface TimelineRow {
  name: string;
  isAttempt: boolean;
  node: string;
  outcome: string;
  created?: Timestamp;
  started?: Timestamp;
  ended?: Timestamp;
}

function rowsOf(attempt: Attempt, events: Event[], maxReplicas: number): TimelineRow[] {
  const { number, createTime: created, startTime: started, endTime: ended } = attempt;
  const replicaRows = attempt.replicas.slice(0, maxReplicas).map(({ name, node, state, exitCode, startTime }) => {
    const exit = events.find(
      (event) => event.attempt === number && event.replica === name && event.replicaState === ReplicaState.EXITED,
    );
    const outcome = exitCode === undefined ? formatEnumName(ReplicaState[state]) : `Exit code ${exitCode}`;
    return { name, isAttempt: false, node, outcome, created, started: startTime, ended: exit?.time ?? ended };
  });
  const outcome = attempt.reason === Reason.UNSPECIFIED ? "" : formatEnumName(Reason[attempt.reason]);
  return [{ name: `Attempt ${number}`, isAttempt: true, node: "", outcome, created, started, ended }, ...replicaRows];
}

function Attempts({ task, events }: { task: Task; events: Event[] }): JSX.Element {
  const now = useNow();
  const [maxReplicas, setMaxReplicas] = useState(REPLICAS_PER_STEP);
  const millis = (time: Timestamp | undefined): number => (time ? timestampMs(time) : now);
  const origin = millis(task.createTime);
  const length = Math.max(millis(task.endTime) - origin, 1);
  const span = (from: Timestamp | undefined, to: Timestamp | undefined) => ({
    left: `${(100 * (millis(from) - origin)) / length}%`,
    width: `${(100 * (millis(to) - millis(from))) / length}%`,
  });
  const bar = ({ created, started, ended, isAttempt }: TimelineRow): JSX.Element => (
    <span class={`timeline ${isAttempt ? "attempt" : ""}`} aria-hidden="true">
      <span class="starting" style={span(created, started ?? ended)} />
      {started && <span style={span(started, ended)} />}
    </span>
  );

  return (
    <Card
      title="Attempts"
      tools={
        <span class="muted">
          <span class="swatch starting" /> Starting <span class="swatch running" /> Running
        </span>
      }
    >
      <Table
        label="Attempts and replicas"
        rows={task.attempts.flatMap((attempt) => rowsOf(attempt, events, maxReplicas))}
        keyOf={(_, index) => String(index)}
        empty="The task has not started."
        columns={[
          {
            title: "Name",
            cell: ({ name, isAttempt }) => (isAttempt ? <strong>{name}</strong> : <span class="indented">{name}</span>),
          },
          { title: `${formatDuration(length)} since the submission`, style: "text", cell: bar },
          {
            title: "Ran for",
            style: "number detail",
            cell: ({ started, ended }) => started && formatDuration(millis(ended) - millis(started)),
          },
          { title: "Node", style: "detail", cell: (row) => row.node },
          { title: "Outcome", cell: (row) => row.outcome },
        ]}
      />
      {task.attempts.some(({ replicas }) => replicas.length > maxReplicas) && (
        <ShowMore onClick={() => setMaxReplicas(maxReplicas * 4)} />
      )}
    </Card>
  );
}

export function TimelineTab({ task }: { task: Task }): JSX.Element {
  const events = useQuery(task.id, (signal) => loadEvents(task.id, signal), { task: task.id });
  const describeType = ({ type, state }: Event): JSX.Element => {
    if (type === EventType.STATE) return <StateBadge state={state} />;
    return (
      <span class={type === EventType.WARNING ? "badge unapproved" : "muted"}>{formatEnumName(EventType[type])}</span>
    );
  };
  return (
    <>
      <Attempts task={task} events={events.data ?? []} />
      <Card title={events.data?.length === MAX_EVENTS ? `The newest ${MAX_EVENTS} events` : "Events"}>
        <Loaded query={events}>
          {(rows) => (
            <Table
              label="Events"
              rows={rows}
              keyOf={(_, index) => String(index)}
              empty="The task's events have expired."
              columns={[
                { title: "Time", cell: ({ time }) => formatTime(time) },
                { title: "Event", cell: describeType },
                { title: "Message", style: "text", cell: ({ message }) => message },
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
