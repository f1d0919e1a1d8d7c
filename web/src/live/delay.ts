// Waits for time to pass.

/** Resolves after `milliseconds`, or as soon as `signal` is aborted. */
export function delay(milliseconds: number, signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const finish = (): void => {
      clearTimeout(timer);
      signal.removeEventListener("abort", finish);
      resolve();
    };
    const timer = setTimeout(finish, signal.aborted ? 0 : milliseconds);
    signal.addEventListener("abort", finish);
  });
}

/** Returns the pause before the next try of a connection. It is random, so that tabs do not all try at once. */
export function reconnectDelay(failures: number): number {
  return Math.min(250 * 2 ** failures, 4000) * (0.5 + Math.random() / 2);
}
