// Loads the lists that several pages show.

import type { MetricSeries } from "@proto/progress_pb";
import type { Task, TaskFilter } from "@proto/task_pb";
import type { Node } from "@proto/virtual_cluster_pb";
import { api } from "./clients";
import { type Listing, readPages } from "./pages";

export type TaskFilterFields = Partial<Omit<TaskFilter, "$typeName" | "$unknown">>;

export function listTasks(filter: TaskFilterFields, limit: number, signal: AbortSignal): Promise<Listing<Task>> {
  return readPages(
    (page) => api.tasks.listTasks({ ...page, filter }, { signal }),
    (reply) => reply.tasks,
    limit,
  );
}

export async function listNodes(signal: AbortSignal): Promise<Node[]> {
  return (
    await readPages(
      (page) => api.cluster.listNodes(page, { signal }),
      (reply) => reply.nodes,
    )
  ).items;
}

/** Returns a job's metrics with these names, or all its metrics. Each is thinned to at most `maxPoints` points. */
export async function listMetrics(
  id: string,
  names: string[],
  maxPoints: number,
  signal: AbortSignal,
): Promise<MetricSeries[]> {
  const list = (page: object) => api.jobs.listMetrics({ ...page, id, names, maxPoints }, { signal });
  return (await readPages(list, (reply) => reply.series)).items;
}
