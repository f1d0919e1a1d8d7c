// Classifies the errors of calls, and words them for people.

import { Code, ConnectError } from "@connectrpc/connect";

/** Whether the same call may succeed later. A failure of the network has the code Unknown. */
export function isTransient(error: unknown): boolean {
  const transientCodes = [Code.Unavailable, Code.DeadlineExceeded, Code.Unknown];
  return error instanceof ConnectError && transientCodes.includes(error.code);
}

export function hasCode(error: unknown, code: Code): boolean {
  return error instanceof ConnectError && error.code === code;
}

/** Returns the error as a sentence. */
export function describeError(error: unknown): string {
  if (hasCode(error, Code.Unknown)) return "The server cannot be reached.";
  const message = ConnectError.from(error).rawMessage.replace(/^spec\./, "");
  // A message that starts with the name of a field or of a task keeps that name's spelling.
  const startsWithWord = /^[a-z]+ (?!is a )/.test(message);
  const text = startsWithWord ? message.charAt(0).toUpperCase() + message.slice(1) : message;
  return text.endsWith(".") ? text : `${text}.`;
}
