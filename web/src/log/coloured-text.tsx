// Shows a line of a log with its colours. The text never becomes markup.

import Anser from "anser";
import type { JSX } from "preact";

/** Matches a report whose JSON is nested at most one level deep. Any other report reaches to the end of its line. */
const REPORT =
  /YARD_(?:REPORT|RESULT)[ \t:]{0,4}(?:\{(?:"(?:[^"\\]|\\.)*"|'[^']*'|[^{}"']|\{(?:"(?:[^"\\]|\\.)*"|'[^']*'|[^{}"'])*\})*\}|\{.*)/g;
/**
 * The codes with which a program sets a terminal's title or marks a link, and the control characters that show nothing.
 */
const INVISIBLE = /\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1a\x1c-\x1f]/g;

/** Returns the line without its reports of metrics, or `undefined` if it has nothing else. */
export function withoutReports(text: string): string | undefined {
  const rest = text.replace(REPORT, "");
  return rest !== text && rest.trim() === "" ? undefined : rest;
}

/** Only the sixteen named colours are shown, because the theme can keep those readable. */
export function ColouredText({ text }: { text: string }): JSX.Element {
  const visibleText = text.replace(INVISIBLE, "");
  if (!visibleText.includes("\x1b")) return <>{visibleText}</>;
  return (
    <>
      {Anser.ansiToJson(visibleText, { use_classes: true, remove_empty: true }).map(
        ({ content, fg, decorations }, index) => (
          <span
            key={index}
            class={[fg?.replace("bright-", ""), ...decorations.map((name) => `ansi-${name}`)].join(" ")}
          >
            {content}
          </span>
        ),
      )}
    </>
  );
}
