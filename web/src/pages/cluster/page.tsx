// Shows the cluster: its nodes, its teams' quotas and queues, and the use of GPUs over time.

import type { JSX } from "preact";
import { PageHeader } from "../../ui/layout";
import { FreeGpus, Nodes } from "./nodes";
import { Queues } from "./queues";
import { TeamQuotas } from "./quotas";
import { UsageOverTime } from "./usage";

export function ClusterPage(): JSX.Element {
  return (
    <>
      <PageHeader title="Cluster" />
      <div class="with-sidebar">
        <div class="stack">
          <Nodes />
          <Queues />
          <UsageOverTime />
        </div>
        <div class="stack">
          <FreeGpus />
          <TeamQuotas />
        </div>
      </div>
    </>
  );
}
