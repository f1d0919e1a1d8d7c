// Lists, creates and edits users, and shows the tokens of the user whom the URL names.

import type { User } from "@proto/identity_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { api } from "../../api/clients";
import { readPages } from "../../api/pages";
import { useUrl } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { ActionButton, DialogButton, type Question } from "../../ui/actions";
import { type Field, FieldControl, type FieldValues } from "../../ui/fields";
import { Card, Loaded } from "../../ui/layout";
import { ShowMore, Table } from "../../ui/table";
import { updateChangedFields } from "./changed-fields";
import { warnOfRunningJobs } from "./running-jobs";
import { Tokens } from "./tokens";

const ROWS_PER_STEP = 100;
const ID_FIELDS: Field[] = [
  { name: "uid", label: "Uid of the user's pods", type: "number" },
  { name: "gid", label: "Gid of the user's pods", type: "number" },
];

function fromValues({ name, uid, gid }: FieldValues): { name?: string; uid?: bigint; gid?: bigint } {
  return { name, uid: uid ? BigInt(uid) : undefined, gid: gid ? BigInt(gid) : undefined };
}

const CREATE_QUESTION: Question = {
  title: "Create a user",
  text: "People who sign in with an identity provider are created by their first sign-in.",
  fields: [{ name: "name", label: "Name", isRequired: true }, ...ID_FIELDS],
  actionLabel: "Create",
  action: (values) => api.identity.createUser({ user: fromValues(values) }),
};

function RowButtons({ user: { name, uid, gid, disabled } }: { user: User }): JSX.Element {
  const initialValues = { name, uid: uid?.toString(), gid: gid?.toString() };
  const edit: Question = {
    title: `Edit ${name}`,
    fields: ID_FIELDS,
    initialValues,
    actionLabel: "Save",
    action: (values) =>
      updateChangedFields(ID_FIELDS, initialValues, values, (updateMask) =>
        api.identity.updateUser({ user: fromValues(values), updateMask }),
      ),
  };
  const setDisabled = (disabled: boolean) =>
    api.identity.updateUser({ user: { name, disabled }, updateMask: { paths: ["disabled"] } }).then(warnOfRunningJobs);
  const disable: Question = {
    title: `Disable ${name}?`,
    text: "The user's tokens and sessions stop working, their notebooks pause, and their shells end. Their running jobs go on.",
    actionLabel: "Disable",
    isDestructive: true,
    action: () => setDisabled(true),
  };
  return (
    <>
      <a class="button" href={`/admin/users?${new URLSearchParams({ user: name }).toString()}`}>
        Tokens
      </a>{" "}
      <DialogButton question={edit}>Edit</DialogButton>{" "}
      {disabled ? (
        <ActionButton action={() => setDisabled(false)}>Enable</ActionButton>
      ) : (
        <DialogButton question={disable}>Disable</DialogButton>
      )}
    </>
  );
}

export function Users(): JSX.Element {
  const chosenUser = useUrl().searchParams.get("user");
  const [search, setSearch] = useState("");
  const [rowLimit, setRowLimit] = useState(ROWS_PER_STEP);
  const users = useQuery(
    "users",
    (signal) =>
      readPages(
        (page) => api.identity.listUsers(page, { signal }),
        (reply) => reply.users,
      ),
    { task: false },
  );
  const matching = users.data?.items.filter(({ name }) => name.toLowerCase().includes(search.toLowerCase())) ?? [];
  const tools = (
    <>
      <FieldControl field={{ name: "search", label: "Search", type: "search" }} value={search} onChange={setSearch} />
      <DialogButton question={CREATE_QUESTION}>Create</DialogButton>
    </>
  );
  return (
    <>
      {chosenUser && <Tokens user={chosenUser} />}
      <Card title="Users" tools={tools}>
        <Loaded query={users}>
          {() => (
            <Table
              label="Users"
              rows={matching.slice(0, rowLimit)}
              keyOf={(user) => user.name}
              empty="No user matches."
              columns={[
                {
                  title: "Name",
                  cell: (user) => (
                    <>
                      {user.name} {user.disabled && <span class="badge failed">Disabled</span>}
                    </>
                  ),
                },
                { title: "Uid", style: "number detail", cell: (user) => user.uid?.toString() },
                { title: "Home folder", style: "detail", cell: (user) => user.home },
                {
                  title: "Groups from the provider",
                  style: "text detail",
                  cell: (user) => user.claimedGroups.join(", "),
                },
                { title: "Actions", style: "actions", cell: (user) => <RowButtons user={user} /> },
              ]}
            />
          )}
        </Loaded>
        {matching.length > rowLimit && <ShowMore onClick={() => setRowLimit(rowLimit * 4)} />}
      </Card>
    </>
  );
}
