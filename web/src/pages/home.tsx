// Shows the user's own work, their teams' use against quota, and the free GPUs.

import { TaskState } from "@proto/task_pb";
import type { JSX } from "preact";
import { useAccount } from "../account";
import { listTasks } from "../api/lists";
import { useQuery } from "../live/use-query";
import { taskColumns } from "../tasks/columns";
import { LIVE_STATES, WAITING_STATES } from "../tasks/facts";
import { Card, CodeBlock, Loaded, PageHeader } from "../ui/layout";
import { Table } from "../ui/table";
import { FreeGpus } from "./cluster/nodes";
import { TeamQuotas } from "./cluster/quotas";

const ROWS_PER_LIST = 8;

const COLUMNS = [taskColumns.name, taskColumns.state, taskColumns.gpus, taskColumns.runTime, taskColumns.status];
const SECTIONS = [
  {
    title: "Running",
    states: LIVE_STATES,

    empty: "Nothing of yours is running.",
  },
  {
    title: "Waiting",
    states: WAITING_STATES,

    empty: "Nothing of yours is waiting.",
  },
  {
    title: "Ended",
    states: [TaskState.SUCCEEDED, TaskState.FAILED, TaskState.KILLED],

    empty: "Nothing of yours has ended yet.",
  },
];

function FirstJob(): JSX.Element {
  const commands = `yard login ${location.origin}\nyard run -- echo hello\nyard run --gpus 1 --code . -- python train.py`;
  return (
    <Card title="Run your first job">
      <div class="stack">
        <p>
          <a href="/start?kind=job">Start a job from this page</a>, or run these commands in a terminal. The last
          command uploads the current folder, and runs a program from it on one GPU.
        </p>
        <CodeBlock text={commands} />
      </div>
    </Card>
  );
}

function OwnTasks(): JSX.Element {
  const lists = useQuery("own", (signal) =>
    Promise.all(SECTIONS.map(({ states }) => listTasks({ states }, ROWS_PER_LIST, signal))),
  );
  return (
    <Loaded query={lists}>
      {(listings) =>
        listings.every(({ items }) => items.length === 0) ? (
          <FirstJob />
        ) : (
          SECTIONS.map(({ title, empty }, index) => (
            <Card
              key={title}
              title={title}
              tools={listings[index]?.hasMore && <a href={`/tasks?state=${title.toLowerCase()}`}>See all</a>}
            >
              <Table
                label={title}
                rows={listings[index]?.items ?? []}
                keyOf={(task) => task.id}
                columns={COLUMNS}
                empty={empty}
              />
            </Card>
          ))
        )
      }
    </Loaded>
  );
}

export function HomePage(): JSX.Element {
  const account = useAccount();
  if (account.caller.aces.length === 0) {
    return (
      <>
        <PageHeader title="Home" />
        <Card title="You belong to no team yet">
          <p>
            Ask an admin to give the user <code>{account.name}</code> access to a virtual cluster. The{" "}
            <a href="/tasks?owner=*">tasks that are shared with you</a> need no team.
          </p>
        </Card>
      </>
    );
  }
  return (
    <>
      <PageHeader title="Home" />
      <div class="with-sidebar">
        <div class="stack aligned-tables">
          <OwnTasks />
        </div>
        <div class="stack">
          <FreeGpus />
          <TeamQuotas />
        </div>
      </div>
    </>
  );
}
