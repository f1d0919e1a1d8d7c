// Lists and edits the server's own groups. The groups of an identity provider are edited at the provider.

import type { Group } from "@proto/identity_pb";
import type { JSX } from "preact";
import { api } from "../../api/clients";
import { readPages } from "../../api/pages";
import { useQuery } from "../../live/use-query";
import { DialogButton, type Question } from "../../ui/actions";
import type { Field } from "../../ui/fields";
import { Card, Loaded } from "../../ui/layout";
import { Table } from "../../ui/table";
import { warnOfRunningJobs } from "./running-jobs";

const MEMBERS_FIELD: Field = { name: "members", label: "Members", type: "lines", hint: "One user on each line" };

function parseMembers(text = ""): string[] {
  return text
    .split("\n")
    .map((name) => name.trim())
    .filter(Boolean);
}

const CREATE_QUESTION: Question = {
  title: "Create a group",
  fields: [{ name: "name", label: "Name", isRequired: true }, MEMBERS_FIELD],
  actionLabel: "Create",
  action: ({ name, members }) => api.identity.createGroup({ group: { name, members: parseMembers(members) } }),
};

function RowButtons({ group: { name, members } }: { group: Group }): JSX.Element {
  const edit: Question = {
    title: `Edit ${name}`,
    fields: [MEMBERS_FIELD],
    initialValues: { members: members.join("\n") },
    actionLabel: "Save",
    action(values) {
      const wanted = parseMembers(values.members);
      const add = wanted.filter((user) => !members.includes(user));
      const remove = members.filter((user) => !wanted.includes(user));
      return api.identity.changeGroupMembers({ name, add, remove }).then(warnOfRunningJobs);
    },
  };
  const remove: Question = {
    title: `Delete ${name}?`,
    text: "The members lose the access that they have through this group.",
    actionLabel: "Delete",
    isDestructive: true,
    action: () => api.identity.deleteGroup({ name }).then(warnOfRunningJobs),
  };
  return (
    <>
      <DialogButton question={edit}>Edit</DialogButton> <DialogButton question={remove}>Delete</DialogButton>
    </>
  );
}

export function Groups(): JSX.Element {
  const groups = useQuery(
    "groups",
    (signal) =>
      readPages(
        (page) => api.identity.listGroups(page, { signal }),
        (reply) => reply.groups,
      ),
    { task: false },
  );
  return (
    <Card title="Groups" tools={<DialogButton question={CREATE_QUESTION}>Create</DialogButton>}>
      <Loaded query={groups}>
        {({ items }) => (
          <Table
            label="Groups"
            rows={items}
            keyOf={(group) => group.name}
            empty="There is no group. The groups of an identity provider need no entry here."
            columns={[
              { title: "Name", cell: (group) => group.name },
              {
                title: "Members",
                style: "text",
                cell: (group) => <span class="one-line">{group.members.join(", ")}</span>,
              },
              { title: "Actions", style: "actions", cell: (group) => <RowButtons group={group} /> },
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
