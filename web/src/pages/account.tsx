// Shows who is signed in, with that user's access, sessions and tokens.

import { Level } from "@proto/acl_pb";
import type { JSX } from "preact";
import { useAccount } from "../account";
import { api, isSignedOut } from "../api/clients";
import { navigate } from "../live/location";
import { ActionButton } from "../ui/actions";
import { formatTime } from "../ui/format";
import { Facts, PageHeader } from "../ui/layout";
import { Tokens } from "./admin/tokens";

export function AccountPage(): JSX.Element {
  const { name, caller } = useAccount();
  const signOut = async (): Promise<void> => {
    await api.identity.revokeToken({ id: caller.token?.id });
    isSignedOut.set(true);
    navigate("/");
  };
  const access = caller.aces.map(
    ({ level, scope }) => `${Level[level].toLowerCase()} of ${scope?.virtualCluster || "the cluster"}`,
  );
  return (
    <>
      <PageHeader title={name}>
        <ActionButton action={signOut}>Sign out</ActionButton>
      </PageHeader>
      <Facts
        facts={{
          Access: access.join(", ") || "None",
          Groups: caller.groups.join(", "),
          "This session ends": formatTime(caller.expireTime),
        }}
      />
      <Tokens user={name} />
    </>
  );
}
