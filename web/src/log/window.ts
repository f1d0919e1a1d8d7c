// Holds the part of a log that is on the page, so that a log of any length scrolls in bounded memory.
//
// The window has at most `MAX_LINES` lines. To move, it reads its lines afresh from another cursor, and replaces the
// old lines only when the new lines are complete. At the end of the log it follows new output, and resumes from its
// cursor after a lost connection.

import { api } from "../api/clients";
import { isTransient } from "../api/errors";
import { delay, reconnectDelay } from "../live/delay";
import { Observable } from "../live/observable";
import { LineAssembler, type LogLine } from "./lines";

const MAX_LINES = 1500;
/** How many lines the window moves at a time. */
const STEP_LINES = 500;
const END_OF_LOG = "9223372036854775807";
const REDRAW_INTERVAL_MS = 100;

/** Which output to show. An empty replica and the attempt 0 select everything. */
export interface LogSelection {
  taskId: string;
  replica: string;
  attempt: number;
}

export interface LogWindowState {
  /** Absent until the first lines have been read. */
  lines?: LogLine[];
  hasEarlier: boolean;
  hasLater: boolean;
  error?: unknown;
}

export class LogWindow {
  readonly state = new Observable<LogWindowState>({ hasEarlier: false, hasLater: false });
  /** Whether the reader is at the end, so that old lines may make room for new lines. */
  isAtEnd = true;
  isMoving = false;
  private reading = new AbortController();

  constructor(private selection: LogSelection) {}

  close(): void {
    this.reading.abort();
  }

  showEnd(): void {
    this.isAtEnd = true;
    this.move((signal) => this.cursorBefore(END_OF_LOG, STEP_LINES, signal));
  }

  showStart(): void {
    this.isAtEnd = false;
    this.move(() => Promise.resolve(0));
  }

  /** Shows the line that begins at `cursor`, with the lines around it. */
  showAround(cursor: number): void {
    this.isAtEnd = false;
    this.move((signal) => this.cursorBefore(String(cursor), STEP_LINES, signal));
  }

  showEarlier(): void {
    const first = this.state.value.lines?.[0];
    if (first && this.state.value.hasEarlier && !this.isMoving) this.showAround(first.start);
  }

  showLater(): void {
    const line = this.state.value.lines?.[STEP_LINES];
    if (line && this.state.value.hasLater && !this.isMoving) this.move(() => Promise.resolve(line.start));
  }

  /** Returns the cursor that lies this many lines before `endCursor`. */
  private async cursorBefore(endCursor: string, lines: number, signal: AbortSignal): Promise<number> {
    const call = new AbortController();
    const request = { ...this.selection, endCursor, tail: BigInt(lines) };
    try {
      for await (const heartbeat of api.tasks.streamLogs(request, { signal: AbortSignal.any([signal, call.signal]) })) {
        return Number(heartbeat.cursor);
      }
      return 0;
    } finally {
      call.abort();
    }
  }

  /** Replaces the window with the lines from the cursor that `findStart` gives, and tries again after an outage. */
  private move(findStart: (signal: AbortSignal) => Promise<number>): void {
    this.reading.abort();
    const reading = (this.reading = new AbortController());
    const { signal } = reading;
    this.isMoving = true;

    const readUntilDone = async (): Promise<void> => {
      let assembler: LineAssembler | undefined;
      let hasEarlier = false;
      for (let failures = 0; !signal.aborted; failures += 1) {
        try {
          if (!assembler) {
            assembler = new LineAssembler(await findStart(signal));
            hasEarlier = assembler.cursor > 0;
          }
          return await this.read(assembler, hasEarlier, signal);
        } catch (error) {
          if (signal.aborted) return;
          if (!isTransient(error) || !this.state.value.lines) this.state.set({ ...this.state.value, error });
          if (!isTransient(error)) return;
          await delay(reconnectDelay(failures), signal);
          if (!this.isMoving) hasEarlier = this.state.value.hasEarlier;
        }
      }
    };
    void readUntilDone().finally(() => reading.abort());
  }

  /** Reads what is stored and then follows the log, until the window is full or the task has ended. */
  private async read(assembler: LineAssembler, hasEarlier: boolean, signal: AbortSignal): Promise<void> {
    let redraw: ReturnType<typeof setTimeout> | undefined;
    const publish = (hasLater: boolean): void => {
      clearTimeout(redraw);
      redraw = undefined;
      if (signal.aborted) return;
      this.isMoving = false;
      this.state.set({ lines: [...assembler.lines], hasEarlier, hasLater });
    };

    for (const follow of [false, true]) {
      for await (const message of api.tasks.streamLogs(
        { ...this.selection, cursor: String(assembler.cursor), follow },
        { signal },
      )) {
        if (message.heartbeat) continue;
        assembler.add(message);
        if (assembler.lines.length > MAX_LINES && !this.isAtEnd) {
          assembler.lines.length = MAX_LINES;
          return publish(true);
        }
        if (assembler.lines.length > MAX_LINES) {
          assembler.lines = assembler.lines.slice(-MAX_LINES);
          hasEarlier = true;
        }
        if (follow) redraw ??= setTimeout(() => publish(false), REDRAW_INTERVAL_MS);
      }
      publish(false);
    }
  }
}
