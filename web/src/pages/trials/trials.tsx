// Compares jobs by one metric: as curves on one chart, as results against parameters, and in a table that sorts.

import { type Reason, TaskState } from "@proto/task_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { listMetrics } from "../../api/lists";
import { COLOUR_COUNT } from "../../charts/colours";
import { LineChart } from "../../charts/line-chart";
import { ScatterChart } from "../../charts/scatter-chart";
import { setUrlParameters, useUrl } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { StateBadge, TaskLink } from "../../tasks/columns";
import { hasEnded, taskTitle } from "../../tasks/facts";
import { type Field, Fields, choicesOf } from "../../ui/fields";
import { formatValue } from "../../ui/format";
import { Card, Empty, Loaded } from "../../ui/layout";
import { type Column, ShowMore, Table } from "../../ui/table";

const ROWS_PER_STEP = 50;
const POINTS_PER_CURVE = 200;
const DEFAULT_CURVE_COUNT = 5;
const MAX_SCATTER_POINTS = 1000;
/** When the user chooses a metric with such a name, the highest value is offered as the best. */
const RISING_METRIC_NAME = /acc(uracy)?\b|accuracy|auc|f1|precision|recall|reward|score|bleu|iou/i;
const PARAMETER_PREFIX = "parameter:";

/** A job with its parameters, and the last point of the metric that is compared. */
export interface ComparedJob {
  id: string;
  name: string;
  state: TaskState;
  reason: Reason;
  parameters: Record<string, string>;
  lastPoint?: { step: bigint; value: number };
}

export interface Comparison {
  jobs: ComparedJob[];
  metric: string;
  /** The metrics that the user can choose from. */
  metrics: string[];
  /** Whether the highest value is the best, unless the user says otherwise. */
  maximizes: boolean;
}

function resultOf({ lastPoint }: ComparedJob): number | undefined {
  return lastPoint && !Number.isNaN(lastPoint.value) ? lastPoint.value : undefined;
}

/** Only a job that has succeeded has a final result, so only such a job can be the best. */
function isRanked(job: ComparedJob): boolean {
  return job.state === TaskState.SUCCEEDED && resultOf(job) !== undefined;
}

/** Sorts the jobs from best to worst. The ranked jobs come first, and the jobs without a result come last. */
function sortByResult(jobs: ComparedJob[], maximizes: boolean): ComparedJob[] {
  const group = (job: ComparedJob): number => (isRanked(job) ? 0 : resultOf(job) === undefined ? 2 : 1);
  const difference = (left: ComparedJob, right: ComparedJob): number => (resultOf(left) ?? 0) - (resultOf(right) ?? 0);
  return jobs.toSorted((left, right) => group(left) - group(right) || (maximizes ? -1 : 1) * difference(left, right));
}

function compareText(left = "", right = ""): number {
  const difference = Number(left) - Number(right);
  return Number.isNaN(difference) ? left.localeCompare(right, undefined, { numeric: true }) : difference;
}

function Curves({ jobs, metric }: { jobs: ComparedJob[]; metric: string }): JSX.Element {
  const loadCurve = async (job: ComparedJob, signal: AbortSignal) => {
    const [series] = await listMetrics(job.id, [metric], POINTS_PER_CURVE, signal);
    return { name: taskTitle(job), points: series?.points ?? [] };
  };
  const key = [metric, jobs.map(({ id, lastPoint }) => `${id} ${lastPoint?.step}`)];
  const curves = useQuery(key, (signal) => Promise.all(jobs.map((job) => loadCurve(job, signal))), {
    task: false,
    keepsPreviousData: true,
  });
  if (jobs.length === 0)
    return (
      <Card title={metric}>
        <Empty>Select jobs in the table to see their curves.</Empty>
      </Card>
    );
  if (curves.data?.length) return <LineChart metric={metric} curves={curves.data} />;
  return (
    <Card title={metric}>
      <div class="plot">
        <Loaded query={curves}>{() => null}</Loaded>
      </div>
    </Card>
  );
}

function ResultsAgainstParameters({
  jobs,
  parameters,
  metric,
}: {
  jobs: ComparedJob[];
  parameters: string[];
  metric: string;
}): JSX.Element {
  const withResults = jobs.filter((job) => Number.isFinite(resultOf(job))).slice(0, MAX_SCATTER_POINTS);
  const pointsOf = (parameter: string) =>
    withResults.map((job) => ({
      name: taskTitle(job),
      parameter: job.parameters[parameter] ?? "",
      result: resultOf(job) ?? 0,
      isFinal: isRanked(job),
    }));
  return (
    <Card title={`Last ${metric} against each parameter`}>
      {parameters.length === 0 || withResults.length === 0 ? (
        <Empty>{parameters.length === 0 ? "The jobs differ in no parameter." : "No job has a result yet."}</Empty>
      ) : (
        <>
          <div class="small-charts">
            {parameters.map((parameter) => (
              <ScatterChart key={parameter} parameter={parameter} metric={metric} points={pointsOf(parameter)} />
            ))}
          </div>
          {!withResults.every(isRanked) && (
            <p class="muted">A hollow point is a job that has not succeeded, so its result is not final.</p>
          )}
        </>
      )}
    </Card>
  );
}

/** Returns how often to load a comparison again. A report causes no event, so jobs that have not ended are polled. */
export function pollIntervalFor(comparison: Comparison): number | undefined {
  return comparison.jobs.some((job) => !hasEnded(job.state)) ? 2000 : undefined;
}

export function ComparisonView({
  comparison: { jobs, metric, metrics, maximizes },
}: {
  comparison: Comparison;
}): JSX.Element {
  const {
    best = maximizes ? "highest" : "lowest",
    sort = "",
    reverse = "",
  } = Object.fromEntries(useUrl().searchParams);
  const [rowLimit, setRowLimit] = useState(ROWS_PER_STEP);
  const [chosenIds, setChosenIds] = useState<string[]>();

  const ranking = sortByResult(jobs, best === "highest");
  const ranks = new Map(ranking.filter(isRanked).map((job, index) => [job.id, index + 1]));
  const allParameters = [...new Set(jobs.flatMap((job) => Object.keys(job.parameters)))].sort();
  const parameters = allParameters.filter((name) => new Set(jobs.map((job) => job.parameters[name])).size > 1);
  const chartedIds =
    chosenIds ??
    ranking
      .filter((job) => job.lastPoint)
      .slice(0, DEFAULT_CURVE_COUNT)
      .map((job) => job.id);

  const textOf = (job: ComparedJob) =>
    sort === "name" ? job.name : job.parameters[sort.slice(PARAMETER_PREFIX.length)];
  const rows = sort === "" ? [...ranking] : ranking.toSorted((left, right) => compareText(textOf(left), textOf(right)));
  if (reverse) rows.reverse();
  const sorting = (key: string, isAscending = true): Column<ComparedJob>["sorting"] => ({
    direction: key !== sort ? undefined : isAscending === !reverse ? "ascending" : "descending",
    onSort: () => setUrlParameters({ sort: key, reverse: key === sort && !reverse ? "true" : "" }),
  });
  const columns: Column<ComparedJob>[] = [
    { title: "Rank", style: "number", cell: (job) => ranks.get(job.id) },
    { title: "Name", cell: (job) => <TaskLink task={job} />, sorting: sorting("name") },
    { title: "State", cell: (job) => <StateBadge state={job.state} reason={job.reason} /> },
    ...parameters.map((name): Column<ComparedJob> => ({
      title: name,
      style: "number",
      cell: (job) => job.parameters[name],
      sorting: sorting(PARAMETER_PREFIX + name),
    })),
    { title: "Step", style: "number detail", cell: (job) => job.lastPoint?.step.toString() },
    {
      title: `Last ${metric}`,
      style: "number",
      cell: (job) => formatValue(job.lastPoint?.value),
      sorting: sorting("", best !== "highest"),
    },
  ];
  const fields: Field[] = [
    { name: "metric", label: "Metric", choices: choicesOf([...new Set([metric, ...metrics])].sort()) },
    {
      name: "best",
      label: "Best is",
      choices: [
        ["lowest", "The lowest"],
        ["highest", "The highest"],
      ],
    },
  ];

  const change = (changed: Record<string, string>): void => {
    const guessedBest = changed.metric && { best: RISING_METRIC_NAME.test(changed.metric) ? "highest" : "lowest" };
    setUrlParameters({ ...changed, ...guessedBest });
  };

  return (
    <>
      <div class="filters">
        <Fields fields={fields} values={{ metric, best }} onChange={change} />
      </div>
      {jobs.some((job) => job.lastPoint) ? (
        <div class="grid">
          <Curves jobs={ranking.filter((job) => chartedIds.includes(job.id))} metric={metric} />
          <ResultsAgainstParameters jobs={ranking} parameters={parameters} metric={metric} />
        </div>
      ) : (
        <p class="callout">No job has reported the metric {metric}.</p>
      )}
      <Card title="Jobs" tools={<span class="muted">The chart shows up to {COLOUR_COUNT} selected jobs.</span>}>
        <Table
          label="The compared jobs"
          rows={rows.slice(0, rowLimit)}
          keyOf={(job) => job.id}
          columns={columns}
          selection={{ keys: chartedIds, onChange: (ids) => setChosenIds(ids.slice(-COLOUR_COUNT)), nameOf: taskTitle }}
          empty="The jobs have been deleted."
        />
        {rows.length > rowLimit && <ShowMore onClick={() => setRowLimit(rowLimit * 4)} />}
      </Card>
    </>
  );
}
