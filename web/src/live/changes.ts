// Follows the server's events, and tells the views when their data may have changed.
//
// A view never builds its state from events. It loads its data again after an event, and after each new connection. So
// a view misses nothing, however long the connection was down.

import { Code } from "@connectrpc/connect";
import { api, isSignedOut } from "../api/clients";
import { hasCode } from "../api/errors";
import { delay, reconnectDelay } from "./delay";
import { Observable } from "./observable";

/** The id of the task that changed last, or `undefined` if anything may have changed. */
export const changes = new Observable<string | undefined>(undefined);

export const isDisconnected = new Observable(false);

/** Makes every view load its data again. */
export function refreshAllViews(): void {
  changes.set(undefined);
}

/** Follows the events of all tasks that the user can see, until `signal` is aborted. */
export async function followChanges(signal: AbortSignal): Promise<void> {
  let failures = 0;
  const onHeader = (): void => {
    failures = 0;
    isDisconnected.set(false);
    refreshAllViews();
  };
  while (!signal.aborted) {
    try {
      for await (const { event } of api.tasks.watchEvents({ skipHistory: true }, { signal, onHeader })) {
        if (event) changes.set(event.taskId);
      }
    } catch (error) {
      if (signal.aborted) return;
      if (hasCode(error, Code.Unauthenticated)) isSignedOut.set(true);
      else isDisconnected.set(true);
    }
    await delay(reconnectDelay(failures++), signal);
  }
}
