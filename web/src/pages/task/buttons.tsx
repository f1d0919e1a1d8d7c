// Shows the buttons of a task's page.

import { type Task, TaskKind } from "@proto/task_pb";
import type { JSX } from "preact";
import { api } from "../../api/clients";
import { randomHex } from "../../api/page-key";
import { navigate } from "../../live/location";
import { TaskButtons } from "../../tasks/buttons";
import { hasEnded, taskTitle } from "../../tasks/facts";
import { ActionButton, DialogButton, type Question } from "../../ui/actions";

/** Opens an endpoint in a new tab. Without a name, it opens JupyterLab or TensorBoard. */
async function openEndpoint(task: Task, endpoint: string): Promise<void> {
  const { url } = await api.tasks.createOpenLink({ taskId: task.id, endpoint });
  open(url, "_blank", "noopener");
}

/** Goes to the job's own TensorBoard, or to a new TensorBoard if the job's own has ended. */
async function showTensorboard(job: Task): Promise<void> {
  const own = await api.tasks.getTask({ id: job.tensorboardId }).catch(() => undefined);
  let tensorboard = own?.task;
  if (!tensorboard || hasEnded(tensorboard.state)) {
    const spec = { virtualCluster: job.virtualCluster, tensorboard: { sources: [{ job: job.id }] } };
    tensorboard = (await api.tensorboards.launchTensorboard({ spec })).tensorboard?.task;
  }
  if (tensorboard?.ready) await openEndpoint(tensorboard, "");
  else navigate(`/tasks/${tensorboard?.id}`);
}

function rerunQuestion(task: Task): Question {
  const requestId = randomHex(16);
  const continuation = {
    name: "continues",
    label: "Go on from this job's folder and newest checkpoint",
    type: "checkbox",
  } as const;
  return {
    title: `Rerun ${taskTitle(task)}?`,
    text: "A new job runs with the same spec and the same code.",
    fields: hasEnded(task.state) ? [continuation] : [],
    actionLabel: "Rerun",
    async action({ continues }) {
      const { job } = await api.jobs.rerunJob({ id: task.id, continues: Boolean(continues), requestId });
      navigate(`/tasks/${job?.task?.id}`);
    },
  };
}

function deleteQuestion(task: Task): Question {
  return {
    title: `Delete ${taskTitle(task)}?`,
    text: "The task's log, metrics and record are deleted for good. Its files on a storage are kept.",
    actionLabel: "Delete",
    isDestructive: true,
    async action() {
      await api.tasks.deleteTask({ id: task.id });
      navigate("/tasks");
      return `Deleted ${taskTitle(task)}.`;
    },
  };
}

export function TaskPageButtons({ task, canManage }: { task: Task; canManage: boolean }): JSX.Element {
  const endpoints = [...(task.spec?.ports ?? []), ...task.addedPorts].map(({ name = "" }) => ({ name, title: name }));
  if (task.kind === TaskKind.NOTEBOOK) endpoints.unshift({ name: "", title: "JupyterLab" });
  if (task.kind === TaskKind.TENSORBOARD) endpoints.unshift({ name: "", title: "TensorBoard" });
  const mayOpen = task.ready && (canManage || task.kind === TaskKind.TENSORBOARD);
  return (
    <>
      {mayOpen &&
        endpoints.map(({ name, title }) => (
          <ActionButton key={name} isPrimary action={() => openEndpoint(task, name)}>
            Open {title}
          </ActionButton>
        ))}
      {task.tensorboardId && <ActionButton action={() => showTensorboard(task)}>TensorBoard</ActionButton>}
      {canManage && task.kind === TaskKind.JOB && <DialogButton question={rerunQuestion(task)}>Rerun</DialogButton>}
      {canManage && <TaskButtons tasks={[task]} />}
      {canManage && hasEnded(task.state) && <DialogButton question={deleteQuestion(task)}>Delete</DialogButton>}
    </>
  );
}
