// Shows the parts of the administration that the user may use.

import { TaskState } from "@proto/task_pb";
import type { JSX } from "preact";
import { useAccount } from "../../account";
import { listTasks } from "../../api/lists";
import { setUrlParameters, useUrl } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { ApproveButton, KillButton } from "../../tasks/buttons";
import { taskColumns } from "../../tasks/columns";
import { type Choice, Fields, choicesOf } from "../../ui/fields";
import { Card, Empty, Loaded, PageHeader, Tabs } from "../../ui/layout";
import { Table } from "../../ui/table";
import { AccessEntries } from "./access-entries";
import { AuditLog } from "./audit-log";
import { Groups } from "./groups";
import { Storages } from "./storages";
import { Users } from "./users";
import { VirtualClusters } from "./virtual-clusters";

const MAX_APPROVALS = 200;
/** The choice that stands for the whole cluster. No virtual cluster can have this name. */
const WHOLE_CLUSTER = "*";

function Approvals(): JSX.Element {
  const { administered } = useAccount();
  const waiting = useQuery("unapproved", (signal) =>
    listTasks({ allOwners: true, states: [TaskState.UNAPPROVED] }, MAX_APPROVALS, signal),
  );
  const { name, owner, virtualCluster, gpus, submitted, status } = taskColumns;
  return (
    <Card
      title="Waiting for approval"
      tools={waiting.data?.hasMore && <a href="/tasks?owner=*&state=unapproved">See all</a>}
    >
      <Loaded query={waiting}>
        {({ items }) => (
          <Table
            label="Tasks that wait for approval"
            rows={items.filter((task) => administered.includes(task.virtualCluster))}
            keyOf={(task) => task.id}
            empty="No task waits for your approval."
            columns={[
              name,
              owner,
              virtualCluster,
              gpus,
              submitted,
              status,
              {
                title: "Actions",
                style: "actions",
                cell: (task) => (
                  <>
                    <ApproveButton tasks={[task]} /> <KillButton tasks={[task]} />
                  </>
                ),
              },
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}

function Members(): JSX.Element {
  const { administered, isClusterAdmin } = useAccount();
  const choices: Choice[] = [
    ...choicesOf(administered),
    ...(isClusterAdmin ? [[WHOLE_CLUSTER, "The whole cluster"] as const] : []),
  ];
  const team = useUrl().searchParams.get("team") ?? choices[0]?.[0];
  return (
    <>
      <div class="filters">
        <Fields
          fields={[{ name: "team", label: "Members of", choices }]}
          values={{ team }}
          onChange={setUrlParameters}
        />
      </div>
      <AccessEntries
        title="Members"
        scope={team === WHOLE_CLUSTER ? { cluster: true } : { virtualCluster: team }}
        empty="The team has no members of its own."
      />
    </>
  );
}

const TABS = [
  { path: "", title: "Approvals", View: Approvals },
  { path: "teams", title: "Virtual clusters", View: VirtualClusters, needsClusterAdmin: true },
  { path: "members", title: "Members", View: Members },
  { path: "storages", title: "Storages", View: Storages },
  { path: "users", title: "Users and tokens", View: Users, needsClusterAdmin: true },
  { path: "groups", title: "Groups", View: Groups, needsClusterAdmin: true },
  { path: "audit", title: "Audit log", View: AuditLog },
];

export function AdminPage({ tab }: { tab: string }): JSX.Element {
  const { administered, isClusterAdmin } = useAccount();
  const tabs = TABS.filter(
    ({ needsClusterAdmin }) => isClusterAdmin || (administered.length > 0 && !needsClusterAdmin),
  );
  const View = tabs.find(({ path }) => path === tab)?.View;
  return (
    <>
      <PageHeader title="Admin" />
      {tabs.length > 0 && <Tabs basePath="/admin" tabs={tabs} current={tab} />}
      {View ? <View /> : <Empty>There is no such page, or it is only for admins.</Empty>}
    </>
  );
}
