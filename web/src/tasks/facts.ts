// Derives what the views show about a task.

import { durationMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { type Task, TaskKind, TaskState } from "@proto/task_pb";
import { formatEnumName, shortId, sum } from "../ui/format";

export const LIVE_STATES = [TaskState.STARTING, TaskState.RUNNING, TaskState.STOPPING];
export const WAITING_STATES = [TaskState.UNAPPROVED, TaskState.QUEUED, TaskState.PAUSED];
export const ACTIVE_STATES = [...LIVE_STATES, ...WAITING_STATES];

export function hasEnded(state: TaskState): boolean {
  return !ACTIVE_STATES.includes(state);
}

export function taskTitle(task: { id: string; name: string }): string {
  return task.name || shortId(task.id);
}

export function kindTitle(kind: TaskKind): string {
  return kind === TaskKind.TENSORBOARD ? "TensorBoard" : formatEnumName(TaskKind[kind]);
}

/** Returns the GPUs of the task's latest attempt. Before the first attempt, returns the GPUs that the spec asks for. */
export function taskGpus({ attempts, spec }: Task): number {
  const replicas = attempts.at(-1)?.replicas;
  if (replicas) return sum(replicas.map((replica) => replica.resources?.gpus ?? 0));

  const defaultGpus = spec?.resources?.gpus ?? 0;
  const roles = Object.values(spec?.roles ?? {});
  if (roles.length === 0) return defaultGpus;
  const gpusOfRole = ({ count = 1, resources, replicas }: (typeof roles)[number]): number => {
    const each = resources?.gpus ?? defaultGpus;
    return count * each + sum(replicas.map((replica) => (replica.resources?.gpus ?? each) - each));
  };
  return sum(roles.map(gpusOfRole));
}

/** Returns how long the task has run over all its attempts, or `undefined` if it never ran. */
export function runTimeMs(task: Task, now: number): number | undefined {
  if (!task.startTime) return undefined;
  const attempt = task.attempts.at(-1);
  const earlier = task.earlierRunTime ? durationMs(task.earlierRunTime) : 0;
  if (!attempt?.startTime) return earlier;
  return earlier + (attempt.endTime ? timestampMs(attempt.endTime) : now) - timestampMs(attempt.startTime);
}
