// Shows the teams' queues, each in the order in which the scheduler considers its tasks.

import type { JSX } from "preact";
import { useAccount } from "../../account";
import { api } from "../../api/clients";
import { setUrlParameters, useUrl } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { TaskLink } from "../../tasks/columns";
import { type Field, Fields, choicesOf } from "../../ui/fields";
import { Card, Loaded } from "../../ui/layout";
import { Table } from "../../ui/table";

/** A user with more teams than this looks at one queue at a time. */
const MAX_QUEUES_AT_ONCE = 8;

export function Queues(): JSX.Element {
  const allTeams = useAccount().virtualClusters.map((vc) => vc.name);
  const canShowAll = allTeams.length <= MAX_QUEUES_AT_ONCE;
  const chosenTeam = useUrl().searchParams.get("queue") ?? (canShowAll ? "" : allTeams[0]);
  const teams = chosenTeam ? [chosenTeam] : allTeams;
  const loadQueue = async (team: string, signal: AbortSignal) => ({
    team,
    ...(await api.tasks.listQueue({ virtualCluster: team }, { signal })),
  });
  const queues = useQuery(teams, (signal) => Promise.all(teams.map((team) => loadQueue(team, signal))));

  const teamField: Field = {
    name: "queue",
    label: "Team",
    choices: [...(canShowAll ? [["", "All"] as const] : []), ...choicesOf(allTeams)],
  };
  return (
    <Card
      title="Queue"
      tools={
        allTeams.length > 1 && (
          <Fields fields={[teamField]} values={{ queue: chosenTeam }} onChange={setUrlParameters} />
        )
      }
    >
      <Loaded query={queues}>
        {(loaded) => (
          <Table
            label="Queued tasks"
            rows={loaded.flatMap(({ team, length, tasks }) => tasks.map((task) => ({ ...task, team, length })))}
            keyOf={(task) => task.id}
            empty={
              loaded.some(({ length }) => length > 0)
                ? "Only tasks that you cannot see are queued."
                : "No task is queued."
            }
            columns={[
              { title: "Team", cell: (task) => task.team },
              { title: "Place", style: "number", cell: ({ position, length }) => `${position} of ${length}` },
              { title: "Name", cell: (task) => <TaskLink task={task} /> },
              { title: "Owner", style: "detail", cell: (task) => task.owner },
              { title: "GPUs", style: "number", cell: (task) => Number(task.gpus) || "" },
              { title: "Priority", style: "number detail", cell: (task) => task.priority },
              {
                title: "Why",
                style: "text detail",
                cell: ({ summary }) => (
                  <span class="muted one-line" title={summary}>
                    {summary}
                  </span>
                ),
              },
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
