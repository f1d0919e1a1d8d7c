// Shows curves of one metric over steps, with each curve's value at the pointer or at its end.

import type { JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { FieldControl } from "../ui/fields";
import { formatValue } from "../ui/format";
import { Card, Loaded } from "../ui/layout";
import { useModule } from "../ui/on-demand";
import { Legend } from "./legend";
import type { Curve, LinePlot } from "./line-plot";

export function LineChart({ metric, curves }: { metric: string; curves: Curve[] }): JSX.Element {
  const library = useModule(() => import("./line-plot"));
  const container = useRef<HTMLDivElement>(null);
  const [plot, setPlot] = useState<LinePlot>();
  const [isLogarithmic, setIsLogarithmic] = useState(false);
  const [pointerStep, setPointerStep] = useState<number>();

  const isLoaded = library.data !== undefined;
  useEffect(() => {
    if (!library.data || !container.current) return;
    const created = library.data.createLinePlot(container.current, curves.length, isLogarithmic, setPointerStep);
    created.setCurves(curves);
    setPlot(created);
    return () => {
      setPlot(undefined);
      created.destroy();
    };
  }, [isLoaded, curves.length, isLogarithmic]);
  const drawnCount = useRef(curves.length);
  useEffect(() => {
    // With another number of curves, the effect above has just replaced the plot.
    if (drawnCount.current === curves.length) plot?.setCurves(curves);
    drawnCount.current = curves.length;
  }, [curves]);

  const entries = curves.map(({ name, points }) => {
    const point = points.findLast(({ step }) => pointerStep === undefined || step <= pointerStep);
    return { name, value: point ? `${formatValue(point.value)} at step ${point.step.toLocaleString("en")}` : "" };
  });
  const scaleSwitch = (
    <FieldControl
      field={{ name: "log", label: "Log scale", type: "checkbox" }}
      value={isLogarithmic ? "true" : ""}
      onChange={(value) => setIsLogarithmic(value !== "")}
    />
  );
  return (
    <Card title={metric} tools={scaleSwitch}>
      <div class="plot">
        <Loaded query={library}>
          {() => <div ref={container} role="img" aria-label={`The curve of ${metric}`} />}
        </Loaded>
      </div>
      <Legend entries={entries} />
    </Card>
  );
}
