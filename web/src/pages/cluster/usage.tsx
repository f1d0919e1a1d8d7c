// Shows the GPU-hours that teams or users have used over time.

import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import type { UsageRecord } from "@proto/virtual_cluster_pb";
import type { JSX } from "preact";
import { api } from "../../api/clients";
import { readPages } from "../../api/pages";
import { BarChart, type BarSeries } from "../../charts/bar-chart";
import { COLOUR_COUNT } from "../../charts/colours";
import { setUrlParameters, useUrl } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { type Field, Fields } from "../../ui/fields";
import { formatTime, sum } from "../../ui/format";
import { Card, Empty, Loaded } from "../../ui/layout";

const MINUTE_MS = 60_000;
const DEFAULT_PERIOD = { name: "", title: "24 hours", intervals: 48, intervalMs: 30 * MINUTE_MS };
const PERIODS = [
  { name: "hour", title: "1 hour", intervals: 60, intervalMs: MINUTE_MS },
  DEFAULT_PERIOD,
  { name: "week", title: "7 days", intervals: 56, intervalMs: 180 * MINUTE_MS },
  { name: "month", title: "30 days", intervals: 60, intervalMs: 720 * MINUTE_MS },
];
const FIELDS: Field[] = [
  {
    name: "by",
    label: "By",
    choices: [
      ["", "Team"],
      ["user", "User"],
    ],
  },
  { name: "period", label: "Period", choices: PERIODS.map(({ name, title }) => [name, title]) },
];

function addUp(lists: number[][]): number[] {
  return (lists[0] ?? []).map((_, interval) => sum(lists.map((values) => values[interval] ?? 0)));
}

/** Returns one series for each name, largest first. The smallest are merged if there are more names than colours. */
function groupRecords(records: UsageRecord[], nameOf: (record: UsageRecord) => string): BarSeries[] {
  const valuesOf = (name: string): number[] =>
    addUp(records.filter((record) => nameOf(record) === name).map((record) => record.intervalGpuHours));
  const series = [...new Set(records.map(nameOf))].map((name) => ({ name, values: valuesOf(name) }));
  series.sort((left, right) => sum(right.values) - sum(left.values));
  if (series.length <= COLOUR_COUNT) return series;
  const others = series.splice(COLOUR_COUNT - 1);
  return [...series, { name: `${others.length} others`, values: addUp(others.map(({ values }) => values)) }];
}

/** Lists the mean utilization of each name's GPUs. A name whose GPUs were never measured is left out. */
function Utilization({
  records,
  nameOf,
}: {
  records: UsageRecord[];
  nameOf: (record: UsageRecord) => string;
}): JSX.Element | null {
  const measured = records.filter((record) => record.measuredGpuHours > 0);
  const describe = (name: string): string => {
    const own = measured.filter((record) => nameOf(record) === name);
    const share = sum(own.map((record) => record.busyGpuHours)) / sum(own.map((record) => record.measuredGpuHours));
    return `${name} ${Math.round(100 * share)}%`;
  };
  const names = [...new Set(measured.map(nameOf))].sort();
  return names.length === 0 ? null : <p class="muted">Mean GPU utilization: {names.map(describe).join(", ")}</p>;
}

export function UsageOverTime(): JSX.Element {
  const values = Object.fromEntries(useUrl().searchParams);
  const { intervals, intervalMs } = PERIODS.find(({ name }) => name === values.period) ?? DEFAULT_PERIOD;
  const load = async (signal: AbortSignal) => {
    const end = Math.ceil(Date.now() / intervalMs) * intervalMs;
    const start = end - intervals * intervalMs;
    const request = { since: timestampFromMs(start), until: timestampFromMs(end), intervals };
    const { items } = await readPages(
      (page) => api.cluster.listUsage({ ...page, ...request }, { signal }),
      (reply) => reply.records,
    );
    const intervalNames = Array.from({ length: intervals }, (_, index) =>
      formatTime(timestampFromMs(start + index * intervalMs)),
    );
    return { records: items, intervalNames };
  };
  const usage = useQuery(intervalMs, load, { task: false, pollMs: MINUTE_MS });
  const nameOf = (record: UsageRecord): string => (values.by === "user" ? record.user : record.virtualCluster);
  return (
    <Card title="GPU-hours" tools={<Fields fields={FIELDS} values={values} onChange={setUrlParameters} />}>
      <Loaded query={usage}>
        {({ records, intervalNames }) =>
          records.length === 0 ? (
            <Empty>No GPU was used in this period.</Empty>
          ) : (
            <>
              <BarChart unit="GPU-hours" intervalNames={intervalNames} series={groupRecords(records, nameOf)} />
              <Utilization records={records} nameOf={nameOf} />
            </>
          )
        }
      </Loaded>
    </Card>
  );
}
