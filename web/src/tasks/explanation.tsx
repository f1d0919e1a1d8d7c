// Shows why a task waits, and what would start it.

import { type Explanation, Wait } from "@proto/explanation_pb";
import type { JSX } from "preact";
import { ID_PATTERN, formatCount, formatTime, shortId } from "../ui/format";

/** The pause between two explanations, each of which may cost the server a dry run on Kubernetes. */
export const DRY_RUN_PAUSE_MS = 5000;

/** Shows a message from the server, in which each id becomes a link. */
export function LinkedMessage({ text }: { text: string }): JSX.Element {
  return (
    <>
      {text.split(ID_PATTERN).map((part, index) =>
        index % 2 === 0 ? (
          part
        ) : (
          <a key={index} href={`/tasks/${part}`}>
            {shortId(part)}
          </a>
        ),
      )}
    </>
  );
}

export function ExplanationView({ explanation }: { explanation: Explanation }): JSX.Element {
  const { wait, summary, position, queueLength, estimatedStartTime, remedies, blockers, otherBlockers } = explanation;
  return (
    <div class={`callout stack ${wait === Wait.NOTHING ? "done" : "waiting"}`}>
      <p>
        <strong>
          <LinkedMessage text={summary} />
        </strong>
        {position > 0 && ` It is number ${position} of ${queueLength} in its team's queue.`}
        {estimatedStartTime &&
          wait !== Wait.NOTHING &&
          ` If every task runs to its time limit, it starts at ${formatTime(estimatedStartTime)}.`}
      </p>
      {remedies.length > 0 && (
        <ul aria-label="What would help">
          {remedies.map((remedy) => (
            <li key={remedy}>{remedy}</li>
          ))}
        </ul>
      )}
      {(blockers.length > 0 || otherBlockers > 0) && (
        <p>
          In its way:{" "}
          {blockers.map(({ taskId, owner, gpus }, index) => (
            <span key={taskId}>
              {index > 0 && ", "}
              <a href={`/tasks/${taskId}`}>{shortId(taskId)}</a> ({owner}, {formatCount(gpus, "GPU")})
            </span>
          ))}
          {otherBlockers > 0 && `${blockers.length > 0 ? " and " : ""}${formatCount(otherBlockers, "other task")}`}.
        </p>
      )}
    </div>
  );
}
