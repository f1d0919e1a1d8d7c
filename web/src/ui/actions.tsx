// Runs what the user asks for, and reports the outcome. An action can first ask for confirmation, or for values.

import type { ComponentChildren, JSX } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { describeError } from "../api/errors";
import { refreshAllViews } from "../live/changes";
import { Observable, useObservable } from "../live/observable";
import { type Field, type FieldValues, Fields } from "./fields";
import { Problem } from "./layout";

const NOTICE_DURATION_MS = 5000;

interface Notice {
  text: string;
  tone: "done" | "problem";
}

/** What a dialog asks before an action runs. */
export interface Question {
  title: string;
  text?: ComponentChildren;
  fields?: Field[];
  initialValues?: FieldValues;
  /** The label of the button that runs the action. Without an action, the dialog only informs. */
  actionLabel?: string;
  isDestructive?: boolean;
  /** Runs the action. It may return a sentence that reports the outcome. */
  action?: (values: FieldValues) => Promise<unknown>;
}

const notices = new Observable<Notice[]>([]);
const openQuestion = new Observable<(Question & { id: number }) | undefined>(undefined);
let questionCount = 0;

function dismiss(notice: Notice): void {
  notices.set(notices.value.filter((other) => other !== notice));
}

/** Shows a message in a corner of the page. A problem stays until the user dismisses it. */
export function showNotice(text: string, tone: Notice["tone"]): void {
  const notice = { text, tone };
  notices.set([...notices.value.slice(-3), notice]);
  if (tone === "done") setTimeout(() => dismiss(notice), NOTICE_DURATION_MS);
}

async function runAndReport(action: Promise<unknown> | undefined): Promise<void> {
  try {
    const outcome = await action;
    if (typeof outcome === "string") showNotice(outcome, "done");
  } finally {
    refreshAllViews();
  }
}

/** Opens a dialog, which runs the question's action if the user agrees. */
export function ask(question: Question): void {
  openQuestion.set({ ...question, id: ++questionCount });
}

/** A button that runs an action at once, and ignores clicks until the action has ended. */
export function ActionButton({
  action,
  isPrimary,
  children,
}: {
  action: () => Promise<unknown>;
  isPrimary?: boolean;
  children: ComponentChildren;
}): JSX.Element {
  const [isBusy, setIsBusy] = useState(false);
  const run = (): void => {
    if (isBusy) return;
    setIsBusy(true);
    runAndReport(action())
      .catch((error: unknown) => showNotice(describeError(error), "problem"))
      .finally(() => setIsBusy(false));
  };
  return (
    <button type="button" class={isPrimary ? "primary" : ""} aria-disabled={isBusy} onClick={run}>
      {children}
    </button>
  );
}

/** A button that asks a question before its action runs. */
export function DialogButton({ question, children }: { question: Question; children: ComponentChildren }): JSX.Element {
  return (
    <button type="button" class={question.isDestructive ? "destructive" : ""} onClick={() => ask(question)}>
      {children}
    </button>
  );
}

function QuestionDialog({ question }: { question: Question }): JSX.Element {
  const dialog = useRef<HTMLDialogElement>(null);
  const [values, setValues] = useState(question.initialValues ?? {});
  const [isBusy, setIsBusy] = useState(false);
  const [problem, setProblem] = useState("");
  useLayoutEffect(() => dialog.current?.showModal(), []);

  const submit = (event: Event): void => {
    event.preventDefault();
    if (isBusy) return;
    setIsBusy(true);
    const trimmedValues = Object.fromEntries(Object.entries(values).map(([name, value]) => [name, value?.trim()]));
    runAndReport(question.action?.(trimmedValues))
      .then(() => dialog.current?.close())
      .catch((error: unknown) => setProblem(describeError(error)))
      .finally(() => setIsBusy(false));
  };
  // The action may have opened the next question already.
  const clearIfCurrent = (): void => void (openQuestion.value === question && openQuestion.set(undefined));
  return (
    <dialog ref={dialog} class="card" aria-labelledby="question-title" onClose={clearIfCurrent}>
      <form class="stack" onSubmit={submit}>
        <h2 id="question-title">{question.title}</h2>
        {question.text && <div>{question.text}</div>}
        <Fields
          fields={question.fields ?? []}
          values={values}
          onChange={(change) => setValues({ ...values, ...change })}
        />
        {problem && <Problem>{problem}</Problem>}
        <div class="buttons">
          <button type="button" onClick={() => dialog.current?.close()}>
            {question.action ? "Cancel" : "Close"}
          </button>
          {question.action && (
            <button class={question.isDestructive ? "primary destructive" : "primary"} aria-disabled={isBusy}>
              {question.actionLabel}
            </button>
          )}
        </div>
      </form>
    </dialog>
  );
}

export function ActionDialog(): JSX.Element | null {
  const question = useObservable(openQuestion);
  return question ? <QuestionDialog key={question.id} question={question} /> : null;
}

export function Notices(): JSX.Element {
  return (
    <div class="notices" role="status">
      {useObservable(notices).map((notice) => (
        <p key={notice} class={`callout ${notice.tone}`}>
          <span>{notice.text}</span>
          <button class="quiet" aria-label="Dismiss" onClick={() => dismiss(notice)}>
            ×
          </button>
        </p>
      ))}
    </div>
  );
}
