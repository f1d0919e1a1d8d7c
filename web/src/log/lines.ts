// Assembles the lines of a log from the messages of StreamLogs.
//
// A message can end anywhere, and the messages of several replicas alternate. A progress bar rewrites its line with
// carriage returns, so a line keeps only what follows its last carriage return. That bounds a line's memory, however
// often the line is rewritten.

import type { StreamLogsResponse } from "@proto/task_service_pb";

const LINE_FEED = 10;
/** A longer line loses its middle. */
const MAX_LINE_LENGTH = 8000;

export interface LogLine {
  /** The cursor at which the line begins. */
  start: number;
  attempt: number;
  replica: string;
  /** The line without its line feed. It may end with a carriage return, and may have colour codes. */
  text: string;
  /** Whether the line is the server's note that output is missing. */
  isGap: boolean;
}

/** Returns what a terminal would show of a line, apart from its colour codes. */
function lastState(text: string): string {
  let end = text.length;
  while (end > 0 && text[end - 1] === "\r") end -= 1;
  const state = text.slice(end === 0 ? 0 : text.lastIndexOf("\r", end - 1) + 1, end + 1);
  if (state.length <= MAX_LINE_LENGTH) return state;
  return `${state.slice(0, MAX_LINE_LENGTH / 2)} […] ${state.slice(-MAX_LINE_LENGTH / 4)}`;
}

export class LineAssembler {
  lines: LogLine[] = [];
  /** For each attempt's replica, the decoder of its output, and its line that has no line feed yet. */
  private sources = new Map<string, { decoder: TextDecoder; openLine?: LogLine }>();

  /** `cursor` is where the next message begins. */
  constructor(public cursor: number) {}

  add({ data, attempt, replica, cursor, gap }: StreamLogsResponse): void {
    const previousCursor = this.cursor;
    this.cursor = Number(cursor);
    const key = `${attempt} ${replica}`;
    if (gap) {
      this.sources.delete(key);
      this.lines.push({
        start: previousCursor,
        attempt,
        replica,
        text: new TextDecoder().decode(data).trim(),
        isGap: true,
      });
      return;
    }

    const source = this.sources.get(key) ?? { decoder: new TextDecoder() };
    this.sources.set(key, source);
    for (let offset = 0; offset < data.length;) {
      const lineFeed = data.indexOf(LINE_FEED, offset);
      const end = lineFeed < 0 ? data.length : lineFeed;
      if (!source.openLine) {
        source.openLine = { start: this.cursor - data.length + offset, attempt, replica, text: "", isGap: false };
        this.lines.push(source.openLine);
      }
      const text = source.decoder.decode(data.subarray(offset, end), { stream: lineFeed < 0 });
      source.openLine.text = lastState(source.openLine.text + text);
      if (lineFeed >= 0) source.openLine = undefined;
      offset = end + 1;
    }
  }
}
