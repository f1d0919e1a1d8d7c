// Shows one sweep, and compares its trials.

import type { Sweep } from "@proto/sweep_pb";
import type { JSX } from "preact";
import { api } from "../../api/clients";
import { listMetrics } from "../../api/lists";
import { readPages } from "../../api/pages";
import { navigate, useUrl } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { taskTitle } from "../../tasks/facts";
import { DialogButton, type Question } from "../../ui/actions";
import { formatCount, formatTime, shortId } from "../../ui/format";
import { Facts, Loaded, PageHeader } from "../../ui/layout";
import { describeOutcomes, endedJobCount } from "./sweeps";
import { type Comparison, ComparisonView, pollIntervalFor } from "./trials";

/** Loads every trial. With an empty `requestedMetric`, the server chooses the metric. */
async function loadTrials(sweepId: string, requestedMetric: string, signal: AbortSignal): Promise<Comparison> {
  let metric = requestedMetric;
  let maximizes = false;
  const { items: jobs } = await readPages(
    (page) => api.jobs.listTrials({ ...page, sweepId, metric }, { signal }),
    (reply) => {
      metric = reply.metric;
      maximizes = reply.maximize;
      return reply.trials;
    },
  );
  // The trials of a sweep run one program, so one trial's metrics stand for all. The oldest trial has run longest.
  const sample = jobs.findLast((job) => job.lastPoint) ?? jobs.at(-1);
  const metrics = sample ? await listMetrics(sample.id, [], 1, signal) : [];
  return { jobs: jobs.reverse(), metric, maximizes, metrics: metrics.map(({ name }) => name) };
}

function SweepButtons({ sweep }: { sweep: Sweep }): JSX.Element {
  const rerunFailed: Question = {
    title: "Rerun the failed trials?",
    text: "Each failed trial runs again with the same spec, and joins this sweep's ranking.",
    actionLabel: "Rerun",
    async action() {
      const { submitted } = await api.jobs.rerunSweep({ id: sweep.id, onlyFailed: true });
      navigate(`/sweeps/${submitted?.sweepId}`);
    },
  };
  const kill: Question = {
    title: `Kill ${taskTitle(sweep)}?`,
    text: "Every trial that has not ended is killed, and cannot be resumed.",
    actionLabel: "Kill",
    isDestructive: true,
    action: async () =>
      `Killed ${formatCount((await api.tasks.killTasks({ sweepId: sweep.id })).killedCount, "trial")}.`,
  };
  return (
    <>
      <a class="button" href={`/tasks?sweep=${sweep.id}`}>
        List as tasks
      </a>
      {sweep.failed > 0 && <DialogButton question={rerunFailed}>Rerun failed</DialogButton>}
      {endedJobCount(sweep) < sweep.count && <DialogButton question={kill}>Kill</DialogButton>}
    </>
  );
}

export function SweepPage({ id }: { id: string }): JSX.Element {
  const metric = useUrl().searchParams.get("metric") ?? "";
  const load = async (signal: AbortSignal) => {
    const { sweep } = await api.jobs.getSweep({ id }, { signal });
    if (!sweep) throw new Error("the server sent no sweep");
    return { sweep, comparison: await loadTrials(sweep.id, metric, signal) };
  };
  const loaded = useQuery([id, metric], load, {
    pollMs: ({ comparison }) => pollIntervalFor(comparison),
    keepsPreviousData: true,
  });
  return (
    <>
      <PageHeader title={loaded.data ? taskTitle(loaded.data.sweep) : "Sweep"}>
        {loaded.data && <SweepButtons sweep={loaded.data.sweep} />}
      </PageHeader>
      <Loaded query={loaded}>
        {({ sweep, comparison }) => (
          <>
            <Facts
              facts={{
                Id: <code>{shortId(sweep.id)}</code>,
                Owner: sweep.owner,
                Team: sweep.virtualCluster,
                Submitted: formatTime(sweep.createTime),
                Trials: describeOutcomes(sweep),
              }}
            />
            <ComparisonView comparison={comparison} />
          </>
        )}
      </Loaded>
    </>
  );
}
