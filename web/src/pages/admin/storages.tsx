// Lists and edits the storages of the virtual clusters that the user is an admin of.

import type { MessageInitShape } from "@bufbuild/protobuf";
import type { Storage, StorageSchema } from "@proto/storage_pb";
import type { JSX } from "preact";
import { useAccount } from "../../account";
import { api } from "../../api/clients";
import { readPages } from "../../api/pages";
import { navigate } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { ActionButton, DialogButton, type Question } from "../../ui/actions";
import { type Field, type FieldValues, choicesOf } from "../../ui/fields";
import { Card, Loaded } from "../../ui/layout";
import { Table } from "../../ui/table";
import { updateChangedFields } from "./changed-fields";

/** Each field's name is its path in an update's mask. */
const TEAM_ADMIN_FIELDS: Field[] = [
  { name: "mount_path", label: "Path at which tasks mount it" },
  { name: "read_only", label: "Read-only", type: "checkbox" },
];
const CLUSTER_ADMIN_FIELDS: Field[] = [
  {
    name: "url",
    label: "Location",
    isRequired: true,
    hint: "Such as pvc://claim, nfs://server/path, s3://bucket or /a/folder",
  },
  { name: "credentials_secret", label: "Kubernetes Secret with a bucket's credentials" },
  ...TEAM_ADMIN_FIELDS,
  { name: "holds_homes", label: "Holds users' home folders", type: "checkbox" },
];

function toValues({
  name,
  virtualCluster,
  url,
  credentialsSecret,
  mountPath,
  readOnly,
  holdsHomes,
}: Storage): FieldValues {
  return {
    name,
    team: virtualCluster,
    url,
    credentials_secret: credentialsSecret,
    mount_path: mountPath,
    read_only: readOnly ? "true" : "",
    holds_homes: holdsHomes ? "true" : "",
  };
}

function fromValues(values: FieldValues): MessageInitShape<typeof StorageSchema> {
  return {
    name: values.name,
    virtualCluster: values.team,
    url: values.url,
    credentialsSecret: values.credentials_secret,
    mountPath: values.mount_path,
    readOnly: Boolean(values.read_only),
    holdsHomes: Boolean(values.holds_homes),
  };
}

function RowButtons({ storage }: { storage: Storage }): JSX.Element {
  const fields = useAccount().isClusterAdmin ? CLUSTER_ADMIN_FIELDS : TEAM_ADMIN_FIELDS;
  const key = { name: storage.name, virtualCluster: storage.virtualCluster };
  const edit: Question = {
    title: `Edit ${storage.name}`,
    fields,
    initialValues: toValues(storage),
    actionLabel: "Save",
    action: (values) =>
      updateChangedFields(fields, toValues(storage), values, (updateMask) =>
        api.cluster.updateStorage({ storage: fromValues(values), updateMask }),
      ),
  };
  const remove: Question = {
    title: `Remove ${storage.name} from ${storage.virtualCluster}?`,
    text: "Tasks can no longer mount it. No files are deleted.",
    actionLabel: "Remove",
    isDestructive: true,
    action: () => api.cluster.deleteStorage(key),
  };
  const probe = async (): Promise<void> => navigate(`/tasks/${(await api.cluster.probeStorage(key)).task?.id}`);
  return (
    <>
      <ActionButton action={probe}>Test</ActionButton> <DialogButton question={edit}>Edit</DialogButton>{" "}
      <DialogButton question={remove}>Remove</DialogButton>
    </>
  );
}

export function Storages(): JSX.Element {
  const { administered, isClusterAdmin } = useAccount();
  const storages = useQuery(
    "storages",
    (signal) =>
      readPages(
        (page) => api.cluster.listStorages(page, { signal }),
        (reply) => reply.storages,
      ),
    { task: false },
  );
  const add: Question = {
    title: "Add a storage",
    fields: [
      { name: "name", label: "Name", isRequired: true },
      { name: "team", label: "Team", choices: choicesOf(administered) },
      ...CLUSTER_ADMIN_FIELDS,
    ],
    initialValues: { team: administered[0] },
    actionLabel: "Add",
    action: (values) => api.cluster.createStorage({ storage: fromValues(values) }),
  };
  return (
    <Card title="Storages" tools={isClusterAdmin && <DialogButton question={add}>Add</DialogButton>}>
      <Loaded query={storages}>
        {({ items }) => (
          <Table
            label="Storages"
            rows={items.filter((storage) => administered.includes(storage.virtualCluster))}
            keyOf={({ virtualCluster, name }) => `${virtualCluster}/${name}`}
            empty="There is no storage. A storage is a folder, a volume or a bucket that a team's tasks can use."
            columns={[
              { title: "Name", cell: (storage) => storage.name },
              { title: "Team", cell: (storage) => storage.virtualCluster },
              { title: "Location", style: "text detail", cell: (storage) => <code>{storage.url}</code> },
              {
                title: "Use",
                style: "detail",
                cell: ({ holdsHomes, readOnly }) =>
                  holdsHomes ? "Home folders" : readOnly ? "Read-only" : "Read and write",
              },
              { title: "Actions", style: "actions", cell: (storage) => <RowButtons storage={storage} /> },
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
