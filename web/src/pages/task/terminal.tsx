// Shows a terminal in one of a task's running replicas.

import { ReplicaState, type Task } from "@proto/task_pb";
import type { JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { describeError } from "../../api/errors";
import { FieldControl, choicesOf } from "../../ui/fields";
import { Empty, Loaded } from "../../ui/layout";
import { useModule } from "../../ui/on-demand";
import type { runTerminal } from "./terminal-session";

function Shell({ run, taskId, replica }: { run: typeof runTerminal; taskId: string; replica: string }): JSX.Element {
  const container = useRef<HTMLDivElement>(null);
  const [shellCount, setShellCount] = useState(1);
  const [ending, setEnding] = useState("");
  useEffect(() => {
    if (!container.current) return;
    const lifetime = new AbortController();
    setEnding("");
    void run(container.current, taskId, replica, lifetime.signal)
      .then((exitCode) => `The shell exited with code ${exitCode}.`, describeError)
      .then((text) => lifetime.signal.aborted || setEnding(text));
    return () => lifetime.abort();
  }, [taskId, replica, shellCount]);

  return (
    <>
      {ending && (
        <p class="callout" role="status">
          {ending} <button onClick={() => setShellCount(shellCount + 1)}>Start a new shell</button>
        </p>
      )}
      <div class="terminal-frame">
        <div ref={container} />
      </div>
      <p class="muted">Shift+Tab moves the focus out of the terminal. The shell ends when you open another view.</p>
    </>
  );
}

export function TerminalTab({ task }: { task: Task }): JSX.Element {
  const library = useModule(() => import("./terminal-session"));
  const [chosenReplica, setChosenReplica] = useState("");
  const replicas = task.attempts.at(-1)?.replicas ?? [];
  const running = replicas.filter(({ state }) => state === ReplicaState.RUNNING).map(({ name }) => name);
  const replica = running.includes(chosenReplica) ? chosenReplica : running[0];
  if (replica === undefined) return <Empty>A terminal needs a replica that runs.</Empty>;
  return (
    <>
      {running.length > 1 && (
        <div class="filters">
          <FieldControl
            field={{ name: "replica", label: "Replica", choices: choicesOf(running) }}
            value={replica}
            onChange={setChosenReplica}
          />
        </div>
      )}
      <Loaded query={library}>
        {({ runTerminal }) => <Shell run={runTerminal} taskId={task.id} replica={replica} />}
      </Loaded>
    </>
  );
}
