// Provides the signed-in user, and the virtual clusters that the user may use, to every view.

import { Level } from "@proto/acl_pb";
import type { WhoAmIResponse } from "@proto/identity_service_pb";
import type { VirtualCluster } from "@proto/virtual_cluster_pb";
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import { api } from "./api/clients";
import { readPages } from "./api/pages";

export interface Account {
  name: string;
  caller: WhoAmIResponse;
  virtualClusters: VirtualCluster[];
  /** The names of the virtual clusters that the user is an admin of. */
  administered: string[];
  isClusterAdmin: boolean;
}

export async function loadAccount(signal: AbortSignal): Promise<Account> {
  const [caller, { items: virtualClusters }] = await Promise.all([
    api.identity.whoAmI({}, { signal }),
    readPages(
      (page) => api.cluster.listVirtualClusters(page, { signal }),
      (reply) => reply.virtualClusters,
    ),
  ]);
  return {
    name: caller.user?.name ?? "",
    caller,
    virtualClusters,
    administered: virtualClusters.filter((vc) => vc.callerLevel === Level.ADMIN).map((vc) => vc.name),
    isClusterAdmin: caller.aces.some((ace) => ace.scope?.cluster && ace.level === Level.ADMIN),
  };
}

export const AccountContext = createContext<Account | undefined>(undefined);

export function useAccount(): Account {
  const account = useContext(AccountContext);
  if (!account) throw new Error("a view was shown before the account was loaded");
  return account;
}
