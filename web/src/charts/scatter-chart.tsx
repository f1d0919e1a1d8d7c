// Plots the trials' results against one parameter.

import type { JSX } from "preact";
import { formatValue } from "../ui/format";

const WIDTH = 320;
const HEIGHT = 260;
const LEFT = 64;
const BOTTOM = 24;
const PADDING = 14;
const MAX_CATEGORY_LABELS = 6;

export interface ScatterPoint {
  name: string;
  parameter: string;
  result: number;
  /** Whether the result is final. A point that is not final is hollow. */
  isFinal: boolean;
}

/** Maps values to positions from 0 to 1, and says which values get a label. */
interface Scale<Value> {
  position: (value: Value) => number;
  ticks: Value[];
  isLogarithmic?: boolean;
}

/** Positive numbers that span more than a factor of 50, such as learning rates, get a logarithmic scale. */
function numericScale(values: number[]): Scale<number> {
  const low = Math.min(...values);
  const high = Math.max(...values);
  if (low === high) return { position: () => 0.5, ticks: [low] };
  const isLogarithmic = low > 0 && high / low > 50;
  const transform = isLogarithmic ? Math.log : (value: number): number => value;
  return {
    isLogarithmic,
    position: (value) => (transform(value) - transform(low)) / (transform(high) - transform(low)),
    ticks: [low, isLogarithmic ? Math.sqrt(low * high) : (low + high) / 2, high],
  };
}

function parameterScale(values: string[]): Scale<string> {
  const distinct = [...new Set(values)];
  const areNumbers = distinct.every((value) => value !== "" && Number.isFinite(Number(value)));
  if (areNumbers && distinct.length > MAX_CATEGORY_LABELS) {
    const scale = numericScale(distinct.map(Number));
    return { ...scale, position: (value) => scale.position(Number(value)), ticks: scale.ticks.map(formatValue) };
  }
  distinct.sort((left, right) => (areNumbers ? Number(left) - Number(right) : left.localeCompare(right)));
  const labelStep = Math.ceil(distinct.length / MAX_CATEGORY_LABELS);
  return {
    position: (value) => (distinct.indexOf(value) + 0.5) / distinct.length,
    ticks: distinct.filter((_, index) => index % labelStep === 0),
  };
}

export function ScatterChart({
  parameter,
  metric,
  points,
}: {
  parameter: string;
  metric: string;
  points: ScatterPoint[];
}): JSX.Element {
  const horizontal = parameterScale(points.map((point) => point.parameter));
  const vertical = numericScale(points.map((point) => point.result));
  const x = (value: string): number => LEFT + PADDING + horizontal.position(value) * (WIDTH - LEFT - 3 * PADDING);
  const y = (value: number): number => PADDING + (1 - vertical.position(value)) * (HEIGHT - BOTTOM - 2 * PADDING);
  return (
    <figure>
      <svg class="chart" viewBox={`0 0 ${WIDTH} ${HEIGHT}`} role="img" aria-label={`${metric} against ${parameter}`}>
        {vertical.isLogarithmic && (
          <text x={LEFT - 6} y={PADDING + 17} text-anchor="end">
            (log scale)
          </text>
        )}
        {vertical.ticks.map((tick) => (
          <g key={tick}>
            <line x1={LEFT} x2={WIDTH} y1={y(tick)} y2={y(tick)} />
            <text x={LEFT - 6} y={y(tick) + 3} text-anchor="end">
              {formatValue(tick)}
            </text>
          </g>
        ))}
        {horizontal.ticks.map((tick) => (
          <text key={tick} x={x(tick)} y={HEIGHT - 8} text-anchor="middle">
            {tick.slice(0, 10) || "not set"}
          </text>
        ))}
        {points.map((point, index) => (
          <circle
            key={index}
            class={point.isFinal ? "" : "hollow"}
            cx={x(point.parameter)}
            cy={y(point.result)}
            r={3.5}
          >
            <title>{`${point.name}: ${formatValue(point.result)}`}</title>
          </circle>
        ))}
      </svg>
      <figcaption>
        {parameter} <span class="muted">{horizontal.isLogarithmic && "(log scale)"}</span>
      </figcaption>
    </figure>
  );
}
