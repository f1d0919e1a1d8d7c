// Shows the nodes' GPUs: how many are free, and which tasks hold the others.

import { ReplicaState, type Task } from "@proto/task_pb";
import type { Node } from "@proto/virtual_cluster_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { listNodes, listTasks } from "../../api/lists";
import { Meter } from "../../charts/meter";
import { useQuery } from "../../live/use-query";
import { TaskLink } from "../../tasks/columns";
import { LIVE_STATES } from "../../tasks/facts";
import { formatGpuUtilization, sum } from "../../ui/format";
import { Card, Empty, Loaded } from "../../ui/layout";
import { ShowMore, Table } from "../../ui/table";

const ROWS_PER_STEP = 25;
const MAX_LIVE_TASKS = 5000;
const MAX_GPU_SQUARES = 32;

/** A task that the user can see, with its GPUs on one node. */
interface Holder {
  task: Task;
  gpus: number;
}

function holdersByNode(tasks: Task[]): Map<string, Holder[]> {
  const byNode = new Map<string, Holder[]>();
  for (const task of tasks) {
    for (const { node, assignedNode, state, resources } of task.attempts.at(-1)?.replicas ?? []) {
      if (!resources?.gpus || state === ReplicaState.EXITED) continue;
      const holders = byNode.get(node || assignedNode) ?? [];
      byNode.set(node || assignedNode, holders);
      const holder = holders.at(-1);
      if (holder?.task === task) holder.gpus += resources.gpus;
      else holders.push({ task, gpus: resources.gpus });
    }
  }
  return byNode;
}

/** Returns why the node gets no new work, or "" if it does get work. */
function closedState(node: Node): string {
  if (!node.ready) return "Not ready";
  if (node.quarantined) return "Quarantined";
  if (node.unhealthyCondition) return "Unhealthy";
  return node.cordoned ? "Cordoned" : "";
}

function isSchedulable(node: Node): boolean {
  return closedState(node) === "";
}

function GpuSquares({ node }: { node: Node }): JSX.Element {
  const taken = Number(node.gpus - node.freeGpus);
  if (node.gpus > MAX_GPU_SQUARES) return <Meter used={taken} capacity={Number(node.gpus)} />;
  return (
    <span class={`gpu-squares ${isSchedulable(node) ? "" : "closed"}`} aria-hidden="true">
      {Array.from({ length: Number(node.gpus) }, (_, index) => (
        <span key={index} class={index < taken ? "taken" : ""} />
      ))}
    </span>
  );
}

function Holders({ node, holders }: { node: Node; holders: Holder[] }): JSX.Element {
  const hiddenGpus = isSchedulable(node) ? Number(node.gpus - node.freeGpus) - sum(holders.map(({ gpus }) => gpus)) : 0;
  const problem = node.restriction?.reason || node.unhealthyCondition;
  return (
    <ul class="holders">
      {holders.map(({ task, gpus }) => (
        <li key={task.id}>
          {gpus} × <TaskLink task={task} /> <span class="muted">{task.owner}</span>
        </li>
      ))}
      {hiddenGpus > 0 && <li class="muted">{hiddenGpus} × work that you cannot see</li>}
      {problem && <li class="muted">{problem}</li>}
    </ul>
  );
}

export function Nodes(): JSX.Element {
  const [rowLimit, setRowLimit] = useState(ROWS_PER_STEP);
  const loaded = useQuery("nodes", async (signal) => {
    const [nodes, live] = await Promise.all([
      listNodes(signal),
      listTasks({ allOwners: true, states: LIVE_STATES }, MAX_LIVE_TASKS, signal),
    ]);
    return { nodes, holders: holdersByNode(live.items) };
  });
  const describeFree = (node: Node) =>
    isSchedulable(node) ? `${node.freeGpus} of ${node.gpus}` : <span class="badge failed">{closedState(node)}</span>;
  return (
    <Card title="Nodes">
      <Loaded query={loaded}>
        {({ nodes, holders }) => (
          <>
            <Table
              label="Nodes"
              rows={nodes.slice(0, rowLimit)}
              keyOf={(node) => node.name}
              empty="The server knows no node."
              columns={[
                { title: "Node", cell: (node) => node.name },
                nodes.some((node) => node.gpuType) && {
                  title: "GPU type",
                  style: "detail",
                  cell: (node) => node.gpuType,
                },
                { title: "GPUs", style: "detail", cell: (node) => <GpuSquares node={node} /> },
                { title: "Free", style: "number", cell: describeFree },
                nodes.some((node) => node.measured?.gpus) && {
                  title: "GPU utilization",
                  style: "number detail",
                  cell: (node) => formatGpuUtilization(node.measured),
                },
                {
                  title: "Held by",
                  style: "text",
                  cell: (node) => <Holders node={node} holders={holders.get(node.name) ?? []} />,
                },
              ]}
            />
            {nodes.length > rowLimit && <ShowMore onClick={() => setRowLimit(rowLimit * 4)} />}
          </>
        )}
      </Loaded>
    </Card>
  );
}

export function FreeGpus(): JSX.Element {
  const loaded = useQuery("nodes", listNodes);
  const describeType = (nodes: Node[], gpuType: string): JSX.Element => {
    const ofType = nodes.filter((node) => node.gpuType === gpuType);
    const free = sum(ofType.map((node) => node.freeGpus));
    const total = sum(ofType.map((node) => node.gpus));
    return (
      <li key={gpuType}>
        <span>{gpuType || "GPUs"}</span>
        <span>
          <strong>{free}</strong> of {total} free
        </span>
        <Meter used={total - free} capacity={total} />
      </li>
    );
  };
  return (
    <Card title="Free GPUs">
      <Loaded query={loaded}>
        {(nodes) => {
          const gpuTypes = [...new Set(nodes.filter((node) => node.gpus > 0).map((node) => node.gpuType))].sort();
          return gpuTypes.length === 0 ? (
            <Empty>The cluster has no GPUs.</Empty>
          ) : (
            <ul class="meters">{gpuTypes.map((type) => describeType(nodes, type))}</ul>
          );
        }}
      </Loaded>
    </Card>
  );
}
