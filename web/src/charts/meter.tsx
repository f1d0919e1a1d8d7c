// Shows how much of a capacity is in use.

import type { JSX } from "preact";

/**
 * A bar for `used` of `capacity`, followed by a striped bar for `borrowed`. The text beside it must give the numbers.
 */
export function Meter({
  used,
  borrowed = 0,
  capacity,
}: {
  used: number;
  borrowed?: number;
  capacity: number;
}): JSX.Element {
  const width = (amount: number): string => `${(100 * amount) / Math.max(capacity, used + borrowed, 1)}%`;
  return (
    <span class="meter" aria-hidden="true">
      <span style={{ width: width(used) }} />
      <span class="borrowed" style={{ width: width(borrowed) }} />
    </span>
  );
}
