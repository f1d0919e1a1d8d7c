// Provides values that follow the passing of time.

import { useEffect, useState } from "preact/hooks";

/** Returns the time in Unix milliseconds, and renders the component again every second. */
export function useNow(): number {
  const [, setTick] = useState(0);
  useEffect(() => {
    const timer = setInterval(() => setTick((tick) => tick + 1), 1000);
    return () => clearInterval(timer);
  }, []);
  return Date.now();
}

/** Returns `text` once it has stopped changing, so that typing does not cause a call for each key. */
export function useDebouncedText(text: string): string {
  const [settled, setSettled] = useState(text);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(text), 250);
    return () => clearTimeout(timer);
  }, [text]);
  return settled;
}
