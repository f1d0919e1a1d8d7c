// Keeps the page key, which is the half of a session's token that is not in the cookie.
//
// Local storage belongs to one origin, so a page that a task serves can neither read the key nor replace it.

const STORAGE_KEY = "yard-page-key";

/** Returns this many random bytes in hexadecimal. */
export function randomHex(bytes: number): string {
  const values = crypto.getRandomValues(new Uint8Array(bytes));
  return Array.from(values, (value) => value.toString(16).padStart(2, "0")).join("");
}

/** Returns this browser's page key, which is created on first use. */
export function pageKey(): string {
  const key = localStorage.getItem(STORAGE_KEY) ?? randomHex(32);
  localStorage.setItem(STORAGE_KEY, key);
  return key;
}
