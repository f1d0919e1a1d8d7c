// Shows one task: its state, why it waits, its buttons, and the tab that the URL names.

import { Code } from "@connectrpc/connect";
import { Level } from "@proto/acl_pb";
import { type Task, TaskKind, TaskState } from "@proto/task_pb";
import type { JSX } from "preact";
import { api } from "../../api/clients";
import { hasCode } from "../../api/errors";
import { navigate } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { RunTime, StateBadge } from "../../tasks/columns";
import { DRY_RUN_PAUSE_MS, ExplanationView, LinkedMessage } from "../../tasks/explanation";
import { WAITING_STATES, kindTitle, taskGpus, taskTitle } from "../../tasks/facts";
import { formatTime, shortId } from "../../ui/format";
import { Empty, Facts, Loaded, PageHeader, Tabs } from "../../ui/layout";
import { AccessEntries } from "../admin/access-entries";
import { TaskPageButtons } from "./buttons";
import { FilesTab } from "./files";
import { HealthTab, IdleGpuWarning } from "./health";
import { LogTab } from "./log";
import { CheckpointsTab, MetricsTab } from "./metrics";
import { SpecTab } from "./spec";
import { TerminalTab } from "./terminal";
import { TimelineTab } from "./timeline";

interface TaskTab {
  path: string;
  title: string;
  View: (props: { task: Task }) => JSX.Element;
  isOnlyForJobs?: boolean;
  /** Whether the tab needs the task's owner or an admin of the task. */
  needsManager?: boolean;
}

function SharingTab({ task }: { task: Task }): JSX.Element {
  return (
    <AccessEntries
      title="Shared with"
      scope={{ taskId: task.id }}
      empty="The task is shared with nobody. Its team's collaborators and admins can still see it."
    />
  );
}

const TABS: TaskTab[] = [
  { path: "", title: "Log", View: LogTab },
  { path: "metrics", title: "Curves", View: MetricsTab, isOnlyForJobs: true },
  { path: "timeline", title: "Timeline", View: TimelineTab },
  { path: "health", title: "Health", View: HealthTab },
  { path: "checkpoints", title: "Checkpoints", View: CheckpointsTab, isOnlyForJobs: true },
  { path: "files", title: "Files", View: FilesTab, needsManager: true },
  { path: "terminal", title: "Terminal", View: TerminalTab, needsManager: true },
  { path: "spec", title: "Spec", View: SpecTab },
  { path: "sharing", title: "Sharing", View: SharingTab, needsManager: true },
];

async function loadTask(id: string, signal: AbortSignal): Promise<{ task: Task; canManage: boolean }> {
  const { task } = await api.tasks.getTask({ id }, { signal }).catch(async (error: unknown) => {
    // An id in a message may be a sweep's.
    const found = hasCode(error, Code.NotFound) && (await api.jobs.getSweep({ id }, { signal }).catch(() => undefined));
    if (found) navigate(`/sweeps/${found.sweep?.id}`, "replace");
    throw error;
  });
  if (!task) throw new Error("the server sent no task");
  const access = await api.acl.checkAccess({ scope: { taskId: task.id }, level: Level.ADMIN }, { signal });
  return { task, canManage: access.allowed };
}

function WhyItWaits({ task }: { task: Task }): JSX.Element {
  const reply = useQuery(
    [task.id, task.state, task.reason],
    (signal) => api.tasks.explainTask({ id: task.id }, { signal }),
    { minPauseMs: DRY_RUN_PAUSE_MS },
  );
  return (
    <Loaded query={reply}>{({ explanation }) => explanation && <ExplanationView explanation={explanation} />}</Loaded>
  );
}

function Status({ task }: { task: Task }): JSX.Element | null {
  if (WAITING_STATES.includes(task.state)) return <WhyItWaits task={task} />;
  if (task.ready || task.state === TaskState.SUCCEEDED) return null;
  return (
    <p class={`callout ${task.state === TaskState.FAILED ? "problem" : ""}`}>
      <LinkedMessage text={task.message} />
    </p>
  );
}

function TaskFacts({ task }: { task: Task }): JSX.Element {
  const link = (section: string, id: string) => id && <a href={`/${section}/${id}`}>{shortId(id)}</a>;
  const pairs = (map: Record<string, string> = {}) =>
    Object.entries(map)
      .map((pair) => pair.join("="))
      .join(", ");
  const gpus = taskGpus(task);
  const domains = task.attempts.at(-1)?.domains;
  const facts = {
    Id: <code>{shortId(task.id)}</code>,
    Kind: kindTitle(task.kind) + (task.spec?.preemptible ? ", preemptible" : ""),
    Owner: task.owner,
    Team: task.virtualCluster,
    GPUs: gpus > 0 && `${gpus} ${task.attempts.at(-1)?.gpuType ?? ""}`,
    "Placed in": domains && `${domains.level} ${domains.names.join(", ")}`,
    Submitted: formatTime(task.createTime),
    "Run time": task.startTime && <RunTime task={task} />,
    "Time limit": task.spec?.maxRunTime,
    Ended: formatTime(task.endTime),
    "Exit code": task.exitCode?.toString(),
    Sweep: link("sweeps", task.sweepId),
    "Rerun of": link("tasks", task.rerunOf),
    Parent: link("tasks", task.parentId),
    Parameters: pairs(task.parameters),
    Labels: pairs(task.spec?.labels),
  };
  return <Facts facts={facts} />;
}

export function TaskPage({ id, tab }: { id: string; tab: string }): JSX.Element {
  // Events name a task by its whole id. For a name or a prefix, every event counts.
  const loaded = useQuery(id, (signal) => loadTask(id, signal), {
    task: id.length === 36 ? id : undefined,
  });
  if (!loaded.data) {
    return (
      <>
        <PageHeader title="Task" />
        <Loaded query={loaded}>{() => null}</Loaded>
      </>
    );
  }

  const { task, canManage } = loaded.data;
  const tabs = TABS.filter(
    (tab) => (canManage || !tab.needsManager) && (task.kind === TaskKind.JOB || !tab.isOnlyForJobs),
  );
  const View = tabs.find(({ path }) => path === tab)?.View;
  return (
    <>
      <PageHeader title={taskTitle(task)} badge={<StateBadge state={task.state} reason={task.reason} />}>
        <TaskPageButtons task={task} canManage={canManage} />
      </PageHeader>
      <TaskFacts task={task} />
      <Status task={task} />
      <IdleGpuWarning task={task} />
      {task.notices.map((notice) => (
        <p key={notice} class="callout">
          {notice}
        </p>
      ))}
      <Tabs basePath={`/tasks/${encodeURIComponent(id)}`} tabs={tabs} current={tab} />
      {View ? <View task={task} /> : <Empty>This task has no such tab, or you may not see it.</Empty>}
    </>
  );
}
