// Draws stacked bars over equal intervals of time.

import type { JSX } from "preact";
import { formatValue, sum } from "../ui/format";
import { seriesColour } from "./colours";
import { Legend } from "./legend";

export interface BarSeries {
  name: string;
  /** One value for each interval. */
  values: number[];
}

export function BarChart({
  unit,
  intervalNames,
  series,
}: {
  unit: string;
  intervalNames: string[];
  series: BarSeries[];
}): JSX.Element {
  const totals = intervalNames.map((_, interval) => sum(series.map(({ values }) => values[interval] ?? 0)));
  const highest = Math.max(...totals);
  return (
    <>
      <p class="muted axis-label">
        {formatValue(highest)} {unit}
      </p>
      <div class="bars" role="img" aria-label={`${unit} in each interval`}>
        {intervalNames.map((intervalName, interval) => (
          <div key={interval}>
            {series.map(({ name, values }, index) => (
              <div
                key={name}
                title={`${intervalName}, ${name}: ${formatValue(values[interval])} ${unit}`}
                style={{ height: `${(100 * (values[interval] ?? 0)) / highest}%`, background: seriesColour(index) }}
              />
            ))}
          </div>
        ))}
      </div>
      <p class="muted axis-label">
        <span>{intervalNames[0]}</span> <span>{intervalNames.at(-1)}</span>
      </p>
      <Legend entries={series.map(({ name, values }) => ({ name, value: formatValue(sum(values)) }))} />
    </>
  );
}
