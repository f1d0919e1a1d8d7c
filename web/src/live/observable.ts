// Holds a value that components can follow.

import { useEffect, useState } from "preact/hooks";

export class Observable<Value> {
  private listeners = new Set<(value: Value) => void>();

  constructor(public value: Value) {}

  /** Replaces the value, and tells every listener, even if the value is the same. */
  set(value: Value): void {
    this.value = value;
    [...this.listeners].forEach((listener) => listener(value));
  }

  /** Calls `listener` with each new value. Returns the function that stops the calls. */
  subscribe(listener: (value: Value) => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }
}

/** Returns the observable's value, and renders the component again whenever the value changes. */
export function useObservable<Value>(observable: Observable<Value>): Value {
  const [, setSeen] = useState({ value: observable.value });
  const rendered = observable.value;
  useEffect(() => {
    if (observable.value !== rendered) setSeen({ value: observable.value });
    return observable.subscribe((value) => setSeen((seen) => (seen.value === value ? seen : { value })));
  }, [observable]);
  return rendered;
}
