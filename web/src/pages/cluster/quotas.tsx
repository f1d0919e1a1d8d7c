// Shows each of the user's teams with its use of GPUs against its quota, and what it borrows.

import type { GetVirtualClusterResponse } from "@proto/cluster_service_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { useAccount } from "../../account";
import { api } from "../../api/clients";
import { Meter } from "../../charts/meter";
import { useQuery } from "../../live/use-query";
import { Card, Empty, Loaded } from "../../ui/layout";
import { ShowMore } from "../../ui/table";

const TEAMS_PER_STEP = 12;

function TeamRows({ team: { virtualCluster, usage } }: { team: GetVirtualClusterResponse }): JSX.Element {
  const hasQuota = Object.keys(virtualCluster?.quota?.gpus ?? {}).length > 0;
  return (
    <>
      {usage?.gpus.map(({ gpuType, used, capacity, preemptible }) => (
        <li key={gpuType}>
          <span>
            {virtualCluster?.name} <span class="muted">{gpuType !== "any" && gpuType}</span>{" "}
            {virtualCluster?.drained && <span class="badge paused">Drained</span>}
          </span>
          <span>
            <strong>{Number(used)}</strong> {hasQuota ? `of ${capacity} used` : "used, no quota"}
            {preemptible > 0 && `, ${preemptible} borrowed`}
          </span>
          <Meter used={Number(used)} borrowed={Number(preemptible)} capacity={Number(capacity)} />
        </li>
      ))}
    </>
  );
}

export function TeamQuotas(): JSX.Element {
  const { virtualClusters } = useAccount();
  const [limit, setLimit] = useState(TEAMS_PER_STEP);
  const names = virtualClusters.slice(0, limit).map((vc) => vc.name);
  const teams = useQuery(
    names,
    (signal) => Promise.all(names.map((name) => api.cluster.getVirtualCluster({ name }, { signal }))),
    { keepsPreviousData: true },
  );
  return (
    <Card title="Teams' GPUs">
      {names.length === 0 && <Empty>You belong to no team.</Empty>}
      <Loaded query={teams}>
        {(replies) => (
          <ul class="meters">
            {replies.map((team) => (
              <TeamRows key={team.virtualCluster?.name} team={team} />
            ))}
          </ul>
        )}
      </Loaded>
      {virtualClusters.length > limit && <ShowMore onClick={() => setLimit(limit * 4)} />}
    </Card>
  );
}
