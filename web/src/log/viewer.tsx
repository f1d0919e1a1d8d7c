// Shows a window of a log, and moves the window as the reader scrolls.

import type { JSX } from "preact";
import { useEffect, useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { describeError } from "../api/errors";
import { useObservable } from "../live/observable";
import { Empty, Loading, Problem } from "../ui/layout";
import { ColouredText, withoutReports } from "./coloured-text";
import type { LogLine } from "./lines";
import { type LogSelection, LogWindow } from "./window";

/** How near to an edge of the window the reader comes before the window moves. */
const MOVE_DISTANCE_PX = 600;

interface LogViewerProps {
  selection: LogSelection;
  /** The cursor of a line to show and to mark. Without it, the viewer opens at the end of the log. */
  markedCursor?: number;
  showsReports: boolean;
  /** Returns the text before a line, which names the line's replica or attempt. */
  labelOf: (line: LogLine) => string;
}

/** A line, and its distance from the top of the viewer, which must stay the same when other lines come or go. */
interface ScrollAnchor {
  start: string;
  top: number;
}

function findAnchor(scroller: HTMLElement): ScrollAnchor | undefined {
  const line = [...scroller.querySelectorAll<HTMLElement>("[data-start]")].find(
    (line) => line.offsetTop >= scroller.scrollTop,
  );
  return line && { start: line.dataset.start ?? "", top: line.offsetTop - scroller.scrollTop };
}

export function LogViewer({ selection, markedCursor, showsReports, labelOf }: LogViewerProps): JSX.Element {
  const logWindow = useMemo(() => new LogWindow(selection), [JSON.stringify(selection)]);
  const { lines, hasEarlier, hasLater, error } = useObservable(logWindow.state);
  const scroller = useRef<HTMLDivElement>(null);
  /** Where to scroll once the window has moved: to the top, or to the marked line. */
  const destination = useRef<"top" | "mark">(undefined);

  useEffect(() => {
    destination.current = markedCursor === undefined ? undefined : "mark";
    if (markedCursor === undefined) logWindow.showEnd();
    else logWindow.showAround(markedCursor);
    return () => logWindow.close();
  }, [logWindow, markedCursor]);

  // The anchor is read before the new lines replace the old lines.
  const anchor = scroller.current && !logWindow.isAtEnd ? findAnchor(scroller.current) : undefined;
  useLayoutEffect(() => {
    const element = scroller.current;
    if (!element || logWindow.isMoving) return;
    const lineAt = (start: unknown) => element.querySelector<HTMLElement>(`[data-start="${String(start)}"]`);
    if (destination.current === "top") element.scrollTop = 0;
    else if (destination.current === "mark")
      element.scrollTop = (lineAt(markedCursor)?.offsetTop ?? 0) - element.clientHeight / 3;
    else if (logWindow.isAtEnd) element.scrollTop = element.scrollHeight;
    else if (anchor) element.scrollTop = (lineAt(anchor.start)?.offsetTop ?? anchor.top) - anchor.top;
    destination.current = undefined;
  }, [lines, showsReports]);

  const onScroll = ({
    currentTarget: { scrollTop, scrollHeight, clientHeight },
  }: {
    currentTarget: HTMLElement;
  }): void => {
    if (logWindow.isMoving) return;
    const distanceToBottom = scrollHeight - scrollTop - clientHeight;
    logWindow.isAtEnd = !hasLater && distanceToBottom < 8;
    if (scrollTop < MOVE_DISTANCE_PX && !logWindow.isAtEnd && hasEarlier) logWindow.showEarlier();
    else if (distanceToBottom < MOVE_DISTANCE_PX && scrollTop > MOVE_DISTANCE_PX) logWindow.showLater();
  };
  const showStart = (): void => {
    destination.current = "top";
    logWindow.showStart();
  };
  const renderLine = (line: LogLine): JSX.Element | undefined => {
    const text = showsReports || line.start === markedCursor ? line.text : withoutReports(line.text);
    if (text === undefined) return undefined;
    const label = labelOf(line);
    return (
      <div
        key={line.start}
        data-start={line.start}
        class={line.isGap ? "gap" : line.start === markedCursor ? "marked" : undefined}
      >
        {label && <span class="source">{label} </span>}
        <ColouredText text={text} />
      </div>
    );
  };

  const shownLines = lines?.map(renderLine).filter(Boolean);
  return (
    <div class="log-viewer">
      {error !== undefined && <Problem>{describeError(error)}</Problem>}
      <div ref={scroller} class="log" role="region" aria-label="The log" tabIndex={0} onScroll={onScroll}>
        {hasEarlier && <button onClick={() => logWindow.showEarlier()}>Earlier lines</button>}
        {!lines && error === undefined && <Loading />}
        {shownLines?.length === 0 && (
          <Empty>{lines?.length ? "These lines are all reports of metrics." : "The task has written nothing."}</Empty>
        )}
        {shownLines}
        {hasLater && <button onClick={() => logWindow.showLater()}>Later lines</button>}
      </div>
      <div class="buttons">
        <button onClick={showStart}>To the start</button>
        <button onClick={() => logWindow.showEnd()}>To the end</button>
      </div>
    </div>
  );
}
