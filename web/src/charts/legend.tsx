// Names the series of a chart.

import type { JSX } from "preact";
import { seriesColour } from "./colours";

export function Swatch({ index }: { index: number }): JSX.Element {
  return <span class="swatch" style={{ background: seriesColour(index) }} />;
}

export function Legend({ entries }: { entries: { name: string; value: string }[] }): JSX.Element {
  return (
    <ul class="legend">
      {entries.map(({ name, value }, index) => (
        <li key={index}>
          <Swatch index={index} /> <span class="name">{name}</span> <strong>{value}</strong>
        </li>
      ))}
    </ul>
  );
}
