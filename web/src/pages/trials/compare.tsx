// Compares the jobs whose ids are in the URL. Their environment variables serve as their parameters.

import type { JSX } from "preact";
import { api } from "../../api/clients";
import { listMetrics } from "../../api/lists";
import { useUrl } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { Empty, Loaded, PageHeader } from "../../ui/layout";
import { type Comparison, ComparisonView, pollIntervalFor } from "./trials";

const MAX_JOBS = 50;

async function loadComparison(ids: string[], requestedMetric: string | null, signal: AbortSignal): Promise<Comparison> {
  const loadJob = async (id: string) => {
    const [{ task }, series] = await Promise.all([
      api.tasks.getTask({ id }, { signal }),
      listMetrics(id, [], 1, signal),
    ]);
    return task ? [{ task, series }] : [];
  };
  const loaded = (await Promise.all(ids.map(loadJob))).flat();
  const metrics = [...new Set(loaded.flatMap(({ series }) => series.map(({ name }) => name)))];
  const metric = requestedMetric ?? (metrics.includes("loss") ? "loss" : (metrics[0] ?? "loss"));
  const jobs = loaded.map(({ task, series }) => ({
    ...task,
    parameters: { ...task.spec?.env, ...task.parameters },
    lastPoint: series.find(({ name }) => name === metric)?.points.at(-1),
  }));
  return { jobs, metric, metrics, maximizes: false };
}

export function ComparePage(): JSX.Element {
  const { searchParams } = useUrl();
  const ids = [...new Set(searchParams.get("ids")?.split(",").filter(Boolean))];
  const metric = searchParams.get("metric");
  const comparison = useQuery([ids, metric], (signal) => loadComparison(ids.slice(0, MAX_JOBS), metric, signal), {
    pollMs: pollIntervalFor,
    keepsPreviousData: true,
  });
  return (
    <>
      <PageHeader title="Compare" />
      {ids.length > MAX_JOBS && <p class="callout">Only the first {MAX_JOBS} jobs are compared.</p>}
      {ids.length === 0 ? (
        <Empty>
          Select jobs in <a href="/tasks">the list of tasks</a> to compare them.
        </Empty>
      ) : (
        <Loaded query={comparison}>{(loaded) => <ComparisonView comparison={loaded} />}</Loaded>
      )}
    </>
  );
}
