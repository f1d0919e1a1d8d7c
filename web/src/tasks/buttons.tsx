// Shows the buttons that change one task or several tasks.

import { type Task, TaskKind, TaskState } from "@proto/task_pb";
import type { JSX } from "preact";
import { useAccount } from "../account";
import { api } from "../api/clients";
import { describeError } from "../api/errors";
import { ActionButton, DialogButton } from "../ui/actions";
import { formatCount } from "../ui/format";
import { hasEnded, taskTitle } from "./facts";

function describeTasks([first, ...others]: Task[]): string {
  return first && others.length === 0 ? taskTitle(first) : formatCount(others.length + 1, "task");
}

/** Makes one call for each task. One failure does not keep the other calls from being made. */
async function callForEach(tasks: Task[], pastTense: string, call: (task: Task) => Promise<unknown>): Promise<string> {
  const problems: string[] = [];
  for (const task of tasks) {
    await call(task).catch((error: unknown) => problems.push(`${taskTitle(task)} — ${describeError(error)}`));
  }
  if (problems.length > 0) {
    throw new Error(
      `${pastTense} ${tasks.length - problems.length} of ${tasks.length}. ${problems.slice(0, 3).join(" ")}`,
    );
  }
  return `${pastTense} ${describeTasks(tasks)}.`;
}

function canPause({ kind, state }: Task): boolean {
  const isPausableKind = kind === TaskKind.JOB || kind === TaskKind.NOTEBOOK;
  return isPausableKind && !hasEnded(state) && state !== TaskState.PAUSED && state !== TaskState.STOPPING;
}

function pause({ id, kind }: Task): Promise<unknown> {
  return kind === TaskKind.JOB ? api.jobs.pauseJob({ id }) : api.notebooks.pauseNotebook({ id });
}

export function ApproveButton({ tasks }: { tasks: Task[] }): JSX.Element | null {
  const { administered } = useAccount();
  const approvable = tasks.filter(
    (task) => task.state === TaskState.UNAPPROVED && administered.includes(task.virtualCluster),
  );
  if (approvable.length === 0) return null;
  return (
    <ActionButton
      isPrimary
      action={() => callForEach(approvable, "Approved", ({ id }) => api.tasks.approveTask({ id }))}
    >
      Approve
    </ActionButton>
  );
}

export function KillButton({ tasks }: { tasks: Task[] }): JSX.Element | null {
  const active = tasks.filter((task) => !hasEnded(task.state));
  if (active.length === 0) return null;
  const action = async (): Promise<string> => {
    const { killedCount } = await api.tasks.killTasks({ ids: active.map((task) => task.id) });
    return `Killed ${formatCount(killedCount, "task")}.`;
  };
  const text = "A killed task cannot be resumed. Its child tasks are killed too.";
  return (
    <DialogButton
      question={{ title: `Kill ${describeTasks(active)}?`, text, actionLabel: "Kill", isDestructive: true, action }}
    >
      Kill
    </DialogButton>
  );
}

/** Shows each button that applies to at least one of the tasks. A button leaves the other tasks alone. */
export function TaskButtons({ tasks }: { tasks: Task[] }): JSX.Element {
  const paused = tasks.filter((task) => task.state === TaskState.PAUSED);
  const pausable = tasks.filter(canPause);
  const pauseQuestion = {
    title: `Pause ${describeTasks(pausable)}?`,
    text: "The program is stopped, and loses whatever it has not saved. When the task is resumed, it queues again.",
    actionLabel: "Pause",
    action: () => callForEach(pausable, "Paused", pause),
  };
  return (
    <>
      <ApproveButton tasks={tasks} />
      {paused.length > 0 && (
        <ActionButton action={() => callForEach(paused, "Resumed", ({ id }) => api.tasks.resumeTask({ id }))}>
          Resume
        </ActionButton>
      )}
      {pausable.length > 0 && <DialogButton question={pauseQuestion}>Pause</DialogButton>}
      <KillButton tasks={tasks} />
    </>
  );
}
