// Launches a task from a template and a short form, and says beforehand whether the task would start now.

import type { MessageInitShape } from "@bufbuild/protobuf";
import type { TaskSpecSchema } from "@proto/spec_pb";
import { type Task, TaskKind } from "@proto/task_pb";
import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";
import { useAccount } from "../account";
import { api } from "../api/clients";
import { describeError } from "../api/errors";
import { listNodes } from "../api/lists";
import { randomHex } from "../api/page-key";
import { readPages } from "../api/pages";
import { navigate, setUrlParameters, useUrl } from "../live/location";
import { useDebouncedText } from "../live/timers";
import { useQuery } from "../live/use-query";
import { DRY_RUN_PAUSE_MS, ExplanationView } from "../tasks/explanation";
import { kindTitle } from "../tasks/facts";
import { type Field, type FieldValues, Fields, choicesOf, optionalNumber } from "../ui/fields";
import { Card, Empty, Facts, Loaded, PageHeader, Problem } from "../ui/layout";

const KINDS = [TaskKind.NOTEBOOK, TaskKind.SHELL, TaskKind.TENSORBOARD, TaskKind.JOB];

type SpecFields = MessageInitShape<typeof TaskSpecSchema>;

async function launch(
  kind: TaskKind,
  request: { spec: SpecFields; requestId?: string; validateOnly?: boolean },
  signal?: AbortSignal,
): Promise<Task | undefined> {
  switch (kind) {
    case TaskKind.NOTEBOOK:
      return (await api.notebooks.launchNotebook(request, { signal })).notebook?.task;
    case TaskKind.SHELL:
      return (await api.shells.launchShell(request, { signal })).shell?.task;
    case TaskKind.TENSORBOARD:
      return (await api.tensorboards.launchTensorboard(request, { signal })).tensorboard?.task;
    default:
      return (await api.jobs.submitJob(request, { signal })).job?.task;
  }
}

/** The labels of the form's fields, by the names that the server's messages use. */
const FIELD_LABELS: Record<string, string> = {
  name: "Name",
  image: "Image",
  script: "Script",
  env: "Variables",
  "resources.gpus": "GPUs",
  "resources.cpu": "CPU cores",
  "resources.memory": "Memory",
  max_run_time: "Time limit",
};

function describeSpecError(error: unknown): string {
  return describeError(error).replace(/^[\w.]+(?=:)/, (field) => FIELD_LABELS[field] ?? field);
}

/** Reads lines of the form NAME=VALUE. */
function parseVariables(text = ""): Record<string, string> {
  const parseLine = (line: string): [string, string] => {
    const [, name, value = ""] = /^([^=]+?)\s*=\s*(.*)$/.exec(line) ?? [];
    if (name === undefined) throw new Error(`env: write NAME=VALUE in place of "${line}"`);
    return [name, value];
  };
  return Object.fromEntries(
    text
      .split("\n")
      .map((line) => line.trim())
      .filter(Boolean)
      .map(parseLine),
  );
}

/** Builds the spec. An empty field is left out, so that the template or the team's defaults fill it in. */
function specFrom(kind: TaskKind, values: FieldValues): SpecFields {
  const text = (name: string): string | undefined => values[name]?.trim() || undefined;
  const gpuFields =
    kind === TaskKind.TENSORBOARD ? {} : { gpus: optionalNumber(text("gpus")), gpuType: text("gpuType") };
  return {
    virtualCluster: text("team"),
    template: text("template"),
    name: text("name"),
    image: text("image"),
    env: parseVariables(values.env),
    maxRunTime: text("timeLimit"),
    preemptible: values.preemptible ? true : undefined,
    resources: { cpu: text("cpu"), memory: text("memory"), ...gpuFields },
    script: kind === TaskKind.JOB ? text("script") : undefined,
    tensorboard:
      kind === TaskKind.TENSORBOARD
        ? {
            sources: text("jobs")
              ?.split(/[\s,]+/)
              .map((job) => ({ job })),
          }
        : undefined,
  };
}

function fieldsFor(kind: TaskKind, teams: string[], templates: string[], gpuTypes: string[]): Field[] {
  const hasGpus = kind !== TaskKind.TENSORBOARD;
  const fields: (Field | false)[] = [
    { name: "team", label: "Team", choices: choicesOf(teams) },
    { name: "template", label: "Template", choices: [["", "None"], ...choicesOf(templates)] },
    { name: "name", label: "Name" },
    { name: "image", label: "Image" },
    kind === TaskKind.JOB && { name: "script", label: "Script", type: "lines", placeholder: "python train.py" },
    kind === TaskKind.TENSORBOARD && {
      name: "jobs",
      label: "Jobs to show",
      isRequired: true,
      hint: "Their names or ids, with spaces between",
    },
    { name: "env", label: "Variables", type: "lines", rows: 2, placeholder: "One NAME=VALUE on each line" },
    hasGpus && { name: "gpus", label: "GPUs", type: "number" },
    hasGpus &&
      gpuTypes.length > 1 && { name: "gpuType", label: "GPU type", choices: [["", "Any"], ...choicesOf(gpuTypes)] },
    { name: "cpu", label: "CPU cores", placeholder: "Such as 4 or 0.5" },
    { name: "memory", label: "Memory", placeholder: "Such as 16Gi" },
    { name: "timeLimit", label: "Time limit", placeholder: "Such as 90m or 2d" },
    {
      name: "preemptible",
      label: "Preemptible: use other teams' idle GPUs, and stop when they are needed",
      type: "checkbox",
    },
  ];
  return fields.filter((field) => field !== false);
}

/** Says what the task would get, and what it would wait for. */
function Preview({ kind, values }: { kind: TaskKind; values: FieldValues }): JSX.Element {
  const settled = JSON.parse(useDebouncedText(JSON.stringify(values))) as FieldValues;

  let missing = "";
  if (!/^\d{0,9}$/.test(settled.gpus?.trim() ?? "")) missing = "Write the number of GPUs as a whole number.";
  else if (kind === TaskKind.JOB && !settled.script?.trim() && !settled.template)
    missing = "Write a script, or choose a template.";
  else if (kind === TaskKind.TENSORBOARD && !settled.jobs?.trim()) missing = "Name the jobs to show.";
  const load = async (signal: AbortSignal) => ({
    task: missing ? undefined : await launch(kind, { spec: specFrom(kind, settled), validateOnly: true }, signal),
  });
  const preview = useQuery([kind, settled], load, { minPauseMs: DRY_RUN_PAUSE_MS });
  if (missing) return <Empty>{missing}</Empty>;
  if (preview.error !== undefined) return <Problem>{describeSpecError(preview.error)}</Problem>;

  return (
    <Loaded query={preview}>
      {({ task }) => (
        <div class="stack">
          {task?.explanation && <ExplanationView explanation={task.explanation} />}
          {task?.notices.map((notice) => (
            <p key={notice} class="callout">
              {notice}
            </p>
          ))}
          <Facts
            facts={{
              Image: task?.spec?.image,
              GPUs: task?.spec?.resources?.gpus,
              "CPU cores": task?.spec?.resources?.cpu,
              Memory: task?.spec?.resources?.memory,
              "Time limit": task?.spec?.maxRunTime,
              "Stops when idle for": task?.spec?.idleTimeout,
            }}
          />
        </div>
      )}
    </Loaded>
  );
}

export function StartPage(): JSX.Element {
  const teams = useAccount().virtualClusters.map((vc) => vc.name);
  const kindName = useUrl().searchParams.get("kind");
  const kind = KINDS.find((candidate) => TaskKind[candidate].toLowerCase() === kindName) ?? TaskKind.NOTEBOOK;
  const [values, setValues] = useState<FieldValues>({ team: teams.includes("default") ? "default" : teams[0] });
  const [problem, setProblem] = useState("");
  // A second click, or a second try after a lost reply, finds the task that the first created.
  const requestId = useMemo(() => randomHex(16), [kind, values]);

  const listTemplates = (signal: AbortSignal) =>
    readPages(
      (page) => api.templates.listTemplates({ ...page, virtualCluster: values.team }, { signal }),
      (reply) => reply.templates,
    );
  const templates = useQuery(values.team ?? "", listTemplates, { task: false }).data?.items ?? [];
  const nodes = useQuery("nodes", listNodes, { task: false }).data ?? [];
  const gpuTypes = [...new Set(nodes.map((node) => node.gpuType).filter(Boolean))];
  const fields = fieldsFor(kind, teams, [...new Set(templates.map(({ name }) => name))], gpuTypes);

  const submit = (event: Event): void => {
    event.preventDefault();
    const start = async () => launch(kind, { spec: specFrom(kind, values), requestId });
    start()
      .then((task) => navigate(`/tasks/${task?.id}${kind === TaskKind.SHELL ? "/terminal" : ""}`))
      .catch((error: unknown) => setProblem(describeSpecError(error)));
  };
  const change = (changed: FieldValues): void => {
    setProblem("");
    setValues({ ...values, ...("team" in changed && { template: "" }), ...changed });
  };
  return (
    <>
      <PageHeader title="Start" />
      <div class="segments" role="group" aria-label="Kind">
        {KINDS.map((candidate) => (
          <button
            key={candidate}
            aria-pressed={candidate === kind}
            onClick={() => setUrlParameters({ kind: TaskKind[candidate].toLowerCase() })}
          >
            {kindTitle(candidate)}
          </button>
        ))}
      </div>
      <div class="grid">
        <form class="card stack" onSubmit={submit}>
          <div class="form-grid">
            <Fields fields={fields} values={values} onChange={change} />
          </div>

          <p>
            <button class="primary">
              Start the {kind === TaskKind.TENSORBOARD ? "TensorBoard" : kindTitle(kind).toLowerCase()}
            </button>{" "}
            <span class="muted">The template and the team's defaults fill in the empty fields.</span>
          </p>
        </form>
        <Card title="Would it start now?">
          <div aria-live="polite">
            {problem ? <Problem>{problem}</Problem> : <Preview kind={kind} values={values} />}
          </div>
        </Card>
      </div>
    </>
  );
}
