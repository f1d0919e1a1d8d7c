// Lists and edits who has access to the cluster, to a virtual cluster or to a task.

import { type Ace, Level } from "@proto/acl_pb";
import type { JSX } from "preact";
import { api } from "../../api/clients";
import { readPages } from "../../api/pages";
import { useQuery } from "../../live/use-query";
import { DialogButton, type Question } from "../../ui/actions";
import type { Choice, Field } from "../../ui/fields";
import { formatEnumName, formatTime } from "../../ui/format";
import { Card, Loaded } from "../../ui/layout";
import { Table } from "../../ui/table";
import { warnOfRunningJobs } from "./running-jobs";

interface ScopeFields {
  cluster?: boolean;
  virtualCluster?: string;
  taskId?: string;
}

const TEAM_LEVELS: Choice[] = [
  [`${Level.USER}`, "User: runs their own tasks"],
  [`${Level.COLLABORATOR}`, "Collaborator: also sees everyone's tasks"],
  [`${Level.ADMIN}`, "Admin: also manages all tasks and the members"],
];
const TASK_LEVELS: Choice[] = [
  [`${Level.COLLABORATOR}`, "Collaborator: sees the task and its log"],
  [`${Level.ADMIN}`, "Admin: also runs commands as its owner, and kills it"],
];

function principalName({ principal }: Ace): string {
  return principal?.user || principal?.group || "";
}

/** Asks for the level of an existing entry, or for the principal and the level of a new entry. */
function grantQuestion(scope: ScopeFields, existing?: Ace): Question {
  const levels = scope.taskId ? TASK_LEVELS : TEAM_LEVELS;
  const principalFields: Field[] = [
    {
      name: "type",
      label: "For",
      choices: [
        ["user", "A user"],
        ["group", "A group"],
      ],
    },
    { name: "name", label: "Name", isRequired: true },
  ];
  return {
    title: existing ? `Change the access of ${principalName(existing)}` : "Give access",
    fields: [...(existing ? [] : principalFields), { name: "level", label: "Level", choices: levels }],
    initialValues: { type: "user", level: existing ? `${existing.level}` : levels[0]?.[0] },
    actionLabel: "Save",
    action({ type, name, level }) {
      const principal = existing?.principal ?? (type === "user" ? { user: name } : { group: name });
      return api.acl.setAce({ ace: { principal, scope, level: Number(level) } });
    },
  };
}

function removeQuestion(ace: Ace): Question {
  return {
    title: `Remove the access of ${principalName(ace)}?`,
    text: ace.scope?.taskId
      ? undefined
      : "If a user loses all access to the team, their notebooks pause and their shells end.",
    actionLabel: "Remove",
    isDestructive: true,
    action: () => api.acl.deleteAce({ principal: ace.principal, scope: ace.scope }).then(warnOfRunningJobs),
  };
}

export function AccessEntries({
  title,
  scope,
  empty,
}: {
  title: string;
  scope: ScopeFields;
  empty: string;
}): JSX.Element {
  const entries = useQuery(
    scope,
    (signal) =>
      readPages(
        (page) => api.acl.listAces({ ...page, scope }, { signal }),
        (reply) => reply.aces,
      ),
    { task: false },
  );
  return (
    <Card title={title} tools={<DialogButton question={grantQuestion(scope)}>Give access</DialogButton>}>
      <Loaded query={entries}>
        {({ items }) => (
          <Table
            label={title}
            rows={items}
            keyOf={({ principal }) => `${principal?.user}\n${principal?.group}`}
            empty={empty}
            columns={[
              {
                title: "Name",
                cell: (ace) => (
                  <>
                    {principalName(ace)} {ace.principal?.group && <span class="badge">Group</span>}
                  </>
                ),
              },
              { title: "Level", cell: (ace) => formatEnumName(Level[ace.level]) },
              { title: "Set by", style: "detail", cell: (ace) => ace.updatedBy },
              { title: "Set at", style: "text detail", cell: (ace) => formatTime(ace.updateTime) },
              {
                title: "Actions",
                style: "actions",
                cell: (ace) => (
                  <>
                    <DialogButton question={grantQuestion(scope, ace)}>Change</DialogButton>{" "}
                    <DialogButton question={removeQuestion(ace)}>Remove</DialogButton>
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
