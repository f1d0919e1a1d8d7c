// Shows what a job has reported: its curves and its checkpoints.

import type { Task } from "@proto/task_pb";
import type { JSX } from "preact";
import { api } from "../../api/clients";
import { listMetrics } from "../../api/lists";
import { readPages } from "../../api/pages";
import { LineChart } from "../../charts/line-chart";
import { type QueryOptions, useQuery } from "../../live/use-query";
import { hasEnded } from "../../tasks/facts";
import { formatTime } from "../../ui/format";
import { Card, Empty, Loaded } from "../../ui/layout";
import { Table } from "../../ui/table";

const POINTS_PER_CURVE = 300;

/** A report causes no event, so the reports of a job that has not ended are polled. */
function pollingOptions(task: Task): QueryOptions {
  return { task: task.id, pollMs: hasEnded(task.state) ? undefined : 1500 };
}

export function MetricsTab({ task }: { task: Task }): JSX.Element {
  const metrics = useQuery(
    task.id,
    (signal) => listMetrics(task.id, [], POINTS_PER_CURVE, signal),
    pollingOptions(task),
  );
  return (
    <Loaded query={metrics}>
      {(series) =>
        series.length === 0 ? (
          <Empty>
            The job has reported no metric. To get a curve, print lines such as{" "}
            <code>{'YARD_REPORT {"step": 1, "metrics": {"loss": 0.5}}'}</code>
          </Empty>
        ) : (
          <div class="grid">
            {series.map(({ name, points }) => (
              <LineChart key={name} metric={name} curves={[{ name, points }]} />
            ))}
          </div>
        )
      }
    </Loaded>
  );
}

export function CheckpointsTab({ task }: { task: Task }): JSX.Element {
  const load = (signal: AbortSignal) =>
    readPages(
      (page) => api.jobs.listCheckpoints({ ...page, id: task.id }, { signal }),
      (reply) => reply.checkpoints,
    );
  const checkpoints = useQuery(task.id, load, pollingOptions(task));
  return (
    <Card title="Checkpoints">
      <Loaded query={checkpoints}>
        {({ items }) => (
          <Table
            label="Checkpoints"
            rows={items}
            keyOf={(checkpoint) => checkpoint.path}
            empty="The job has no checkpoint. A job that reports a checkpoint resumes from it after a failure."
            columns={[
              { title: "Path", style: "text", cell: ({ path }) => <code>{path}</code> },
              { title: "Step", style: "number", cell: ({ step }) => step?.toString() },
              {
                title: "Attempt",
                style: "number detail",
                cell: ({ attempt }) => (attempt > 0 ? attempt : "From an earlier job"),
              },
              {
                title: "Can be resumed from",
                style: "detail",
                cell: ({ reported, fromStateFile }) => (reported || fromStateFile ? "Yes" : "No, it was not reported"),
              },
              { title: "Time", style: "number detail", cell: ({ time }) => formatTime(time) },
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
