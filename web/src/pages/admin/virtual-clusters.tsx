// Lists and edits virtual clusters.

import type { MessageInitShape } from "@bufbuild/protobuf";
import type { VirtualCluster, VirtualClusterSchema } from "@proto/virtual_cluster_pb";
import type { JSX } from "preact";
import { useAccount } from "../../account";
import { api } from "../../api/clients";
import { DialogButton, type Question } from "../../ui/actions";
import { type Field, type FieldValues, optionalNumber } from "../../ui/fields";
import { Card } from "../../ui/layout";
import { Table } from "../../ui/table";
import { updateChangedFields } from "./changed-fields";

/** Each field's name is its path in an update's mask. */
const NEW_CLUSTER_FIELDS: Field[] = [
  { name: "quota.gpus", label: "GPU quota", hint: "Such as 8, or a100=8, v100=4. Leave it empty for no quota." },
  { name: "quota.gpus_per_user", label: "GPUs that one user gets without approval", type: "number" },
  { name: "quota.preemptible_gpus", label: "GPUs that the team may borrow", type: "number" },
  { name: "maximums.run_time", label: "Longest run of a task", placeholder: "Such as 7d" },
  { name: "namespace", label: "Kubernetes namespace" },
];
const FIELDS: Field[] = [
  ...NEW_CLUSTER_FIELDS,
  { name: "home_storage", label: "Storage for home folders" },
  { name: "data_storage", label: "Storage for /data" },
  { name: "drained", label: "Drained: running tasks go on, and no other task starts", type: "checkbox" },
];

function formatQuota({ quota }: VirtualCluster): string {
  return Object.entries(quota?.gpus ?? {})
    .map(([type, gpus]) => (type === "any" ? `${gpus}` : `${type}=${gpus}`))
    .join(", ");
}

function parseQuota(text = ""): Record<string, number> {
  const parseEntry = (entry: string): [string, number] => {
    const [, type = "any", gpus] = /^(?:(.+?)\s*=\s*)?(\d{1,9})$/.exec(entry) ?? [];
    if (gpus === undefined)
      throw new Error(`the GPU quota has "${entry}"; write a number, or a type and a number such as a100=8`);
    return [type, Number(gpus)];
  };
  return Object.fromEntries(
    text
      .split(",")
      .map((entry) => entry.trim())
      .filter(Boolean)
      .map(parseEntry),
  );
}

function toValues(vc: VirtualCluster): FieldValues {
  return {
    "quota.gpus": formatQuota(vc),
    "quota.gpus_per_user": vc.quota?.gpusPerUser?.toString(),
    "quota.preemptible_gpus": vc.quota?.preemptibleGpus?.toString(),
    "maximums.run_time": vc.maximums?.runTime,
    namespace: vc.namespace,
    home_storage: vc.homeStorage,
    data_storage: vc.dataStorage,
    drained: vc.drained ? "true" : "",
  };
}

function fromValues(name: string | undefined, values: FieldValues): MessageInitShape<typeof VirtualClusterSchema> {
  return {
    name,
    quota: {
      gpus: parseQuota(values["quota.gpus"]),
      gpusPerUser: optionalNumber(values["quota.gpus_per_user"]),
      preemptibleGpus: optionalNumber(values["quota.preemptible_gpus"]),
    },
    maximums: { runTime: values["maximums.run_time"] || undefined },
    namespace: values.namespace,
    homeStorage: values.home_storage,
    dataStorage: values.data_storage,
    drained: Boolean(values.drained),
  };
}

const CREATE_QUESTION: Question = {
  title: "Create a virtual cluster",
  fields: [{ name: "name", label: "Name", isRequired: true }, ...NEW_CLUSTER_FIELDS],
  actionLabel: "Create",
  action: async (values) => api.cluster.createVirtualCluster({ virtualCluster: fromValues(values.name, values) }),
};

function RowButtons({ vc }: { vc: VirtualCluster }): JSX.Element {
  const edit: Question = {
    title: `Edit ${vc.name}`,
    fields: FIELDS,
    initialValues: toValues(vc),
    actionLabel: "Save",
    action: (values) =>
      updateChangedFields(FIELDS, toValues(vc), values, (updateMask) =>
        api.cluster.updateVirtualCluster({ virtualCluster: fromValues(vc.name, values), updateMask }),
      ),
  };
  const remove: Question = {
    title: `Delete ${vc.name}?`,
    text: "Its members' access, its storages and its templates are deleted too. No files are deleted.",
    actionLabel: "Delete",
    isDestructive: true,
    action: () => api.cluster.deleteVirtualCluster({ name: vc.name }),
  };
  return (
    <>
      <DialogButton question={edit}>Edit</DialogButton> <DialogButton question={remove}>Delete</DialogButton>
    </>
  );
}

export function VirtualClusters(): JSX.Element {
  return (
    <Card title="Virtual clusters" tools={<DialogButton question={CREATE_QUESTION}>Create</DialogButton>}>
      <Table
        label="Virtual clusters"
        rows={useAccount().virtualClusters}
        keyOf={(vc) => vc.name}
        empty="There is no virtual cluster."
        columns={[
          {
            title: "Name",
            cell: (vc) => (
              <>
                {vc.name} {vc.drained && <span class="badge paused">Drained</span>}
              </>
            ),
          },
          { title: "GPU quota", cell: (vc) => formatQuota(vc) || "None" },
          { title: "Per user", style: "number detail", cell: (vc) => vc.quota?.gpusPerUser },
          { title: "Longest run", style: "number detail", cell: (vc) => vc.maximums?.runTime },
          { title: "Namespace", style: "detail", cell: (vc) => vc.namespace },
          { title: "Home storage", style: "text detail", cell: (vc) => vc.homeStorage },
          { title: "Actions", style: "actions", cell: (vc) => <RowButtons vc={vc} /> },
        ]}
      />
    </Card>
  );
}
