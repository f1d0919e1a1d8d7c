// Loads a view's data, and keeps the data current.

import { useEffect, useRef, useState } from "preact/hooks";
import { isTransient } from "../api/errors";
import { changes } from "./changes";
import { delay } from "./delay";

const MIN_PAUSE_MS = 400;
const RETRY_MS = 2000;
/** Not every change is an event. Nodes, users and quotas are noticed by loading again after this long. */
const DEFAULT_POLL_MS = 15_000;

/** The state of a query. It has neither data nor an error while the first load is under way. */
export interface Query<Data> {
  data?: Data;
  error?: unknown;
}

export interface QueryOptions<Data = unknown> {
  /** The id of the only task whose events matter. With `false`, no task's events do. Default: every task's. */
  task?: string | false;
  /** The longest time between two loads, or a function that chooses that time by the data. */
  pollMs?: number | ((data: Data) => number | undefined);
  /** The shortest time between two loads. */
  minPauseMs?: number;
  /** Whether the first successful load is also the last, because loading is expensive. */
  loadsOnce?: boolean;
  /** Whether to show the data of the previous key until the new data has come. */
  keepsPreviousData?: boolean;
}

/** Calls `load` at once, and again whenever its result may have changed. A new `key` starts a new query. */
export function useQuery<Data>(
  key: unknown,
  load: (signal: AbortSignal) => Promise<Data>,
  options: QueryOptions<Data> = {},
): Query<Data> {
  const keyText = JSON.stringify(key);
  const [state, setState] = useState<Query<Data> & { keyText: string }>({ keyText });
  const latest = useRef({ load, options });
  latest.current = { load, options };

  useEffect(() => {
    const lifetime = new AbortController();
    const { signal } = lifetime;
    // This is aborted when the data may have changed since the last load began.
    let staleTrigger = new AbortController();
    const markStale = (): void => staleTrigger.abort();
    const unsubscribe = changes.subscribe((task) => {
      if (task === undefined || (latest.current.options.task ?? task) === task) markStale();
    });
    document.addEventListener("visibilitychange", markStale, { signal });

    const keepCurrent = async (): Promise<void> => {
      let data: Data | undefined;
      while (!signal.aborted) {
        staleTrigger = new AbortController();
        const started = performance.now();
        let error: unknown;
        try {
          if (data === undefined || !document.hidden) data = await latest.current.load(signal);
        } catch (failure) {
          error = failure;
        }
        if (signal.aborted) return;
        // The data stays on show through an outage, which the page's banner reports.
        if (error !== undefined && !isTransient(error)) data = undefined;
        setState({ keyText, data, error: data === undefined ? error : undefined });

        if (latest.current.options.loadsOnce && !isTransient(error)) return;

        // A slow query pauses for longer, so that an open page cannot keep the server busy.
        await delay(
          Math.max(
            latest.current.options.minPauseMs ?? MIN_PAUSE_MS,
            Math.min(4 * (performance.now() - started), DEFAULT_POLL_MS),
          ),
          signal,
        );
        const { pollMs } = latest.current.options;
        const chosenPollMs = typeof pollMs === "function" ? (data === undefined ? undefined : pollMs(data)) : pollMs;
        await delay(isTransient(error) ? RETRY_MS : (chosenPollMs ?? DEFAULT_POLL_MS), staleTrigger.signal);
      }
    };
    void keepCurrent();
    return () => {
      lifetime.abort();
      markStale();
      unsubscribe();
    };
  }, [keyText]);

  return state.keyText === keyText || options.keepsPreviousData ? state : {};
}
