// Draws curves with uPlot. This module is loaded on demand.

import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";
import { formatValue } from "../ui/format";
import { seriesColour } from "./colours";

const HEIGHT = 240;
/** These greys can be read on both the light and the dark background. */
const AXIS = {
  stroke: "#7d8794",
  font: "11px system-ui",
  grid: { stroke: "#8892a024", width: 1 },
  ticks: { show: false },
};

/** Steps are whole numbers, so the ticks of their axis are too. */
const STEP_INCREMENTS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();

export interface Curve {
  name: string;
  points: { step: bigint; value: number }[];
}

/** A chart whose curves can be replaced by the same number of other curves. */
export interface LinePlot {
  setCurves(curves: Curve[]): void;
  destroy(): void;
}

/**
 * Creates a chart in `container`. `onPointer` gets the step under the pointer, or `undefined` when the pointer leaves.
 */
export function createLinePlot(
  container: HTMLElement,
  curveCount: number,
  isLogarithmic: boolean,
  onPointer: (step: number | undefined) => void,
): LinePlot {
  const reportPointer = ({ cursor, data }: uPlot): void =>
    onPointer(typeof cursor.idx === "number" ? data[0][cursor.idx] : undefined);
  const formatTicks = (_: uPlot, ticks: (number | null)[]): string[] =>
    ticks.map((tick) => formatValue(tick ?? undefined));
  const options: uPlot.Options = {
    width: container.clientWidth,
    height: HEIGHT,
    legend: { show: false },
    cursor: { y: false },
    scales: { x: { time: false }, y: { distr: isLogarithmic ? 3 : 1 } },
    axes: [
      { ...AXIS, size: 28, incrs: STEP_INCREMENTS },
      { ...AXIS, size: 56, values: formatTicks },
    ],
    series: [
      {},
      ...Array.from({ length: curveCount }, (_, index) => ({
        stroke: seriesColour(index),
        width: 1.5,
        points: { size: 4 },
      })),
    ],
    hooks: { setCursor: [reportPointer] },
  };
  const plot = new uPlot(options, [[], ...Array.from({ length: curveCount }, () => [])], container);
  const resizeObserver = new ResizeObserver(() => plot.setSize({ width: container.clientWidth, height: HEIGHT }));
  resizeObserver.observe(container);

  // A value that cannot be drawn, such as NaN, leaves a gap in its curve.
  const drawable = (value: number): number | null =>
    Number.isFinite(value) && (value > 0 || !isLogarithmic) ? value : null;
  const toTable = ({ points }: Curve): uPlot.AlignedData => [
    points.map((point) => Number(point.step)),
    points.map((point) => drawable(point.value)),
  ];
  return {
    setCurves(curves) {
      const steps = plot.data[0];
      const isZoomed =
        steps.length > 1 && (plot.scales.x?.min !== steps[0] || plot.scales.x?.max !== steps[steps.length - 1]);
      plot.setData(uPlot.join(curves.map(toTable)), !isZoomed);
      if (isZoomed) plot.redraw();
    },
    destroy() {
      resizeObserver.disconnect();
      plot.destroy();
    },
  };
}
