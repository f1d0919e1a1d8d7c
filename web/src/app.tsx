// Chooses between the sign-in page and the signed-in views, and picks the view that the URL names.

import type { JSX } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { AccountContext, loadAccount } from "./account";
import { isSignedOut } from "./api/clients";
import { followChanges } from "./live/changes";
import { followInternalLink, useUrl } from "./live/location";
import { useObservable } from "./live/observable";
import { useQuery } from "./live/use-query";
import { AccountPage } from "./pages/account";
import { AdminPage } from "./pages/admin/page";
import { ClusterPage } from "./pages/cluster/page";
import { HomePage } from "./pages/home";
import { StartPage } from "./pages/start";
import { TaskPage } from "./pages/task/page";
import { TasksPage } from "./pages/tasks";
import { ComparePage } from "./pages/trials/compare";
import { SweepPage } from "./pages/trials/sweep";
import { SweepsPage } from "./pages/trials/sweeps";
import { SignInPage } from "./sign-in/page";
import { ActionDialog, Notices } from "./ui/actions";
import { Empty, Loaded, PageHeader } from "./ui/layout";
import { ConnectionBanner, Navigation } from "./ui/navigation";

/** Decodes a segment of a path. A segment that is not validly encoded stands for itself. */
function decodeSegment(segment: string): string {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

function viewFor(path: string): JSX.Element {
  const [, section = "", id = "", tab = ""] = path.split("/").map(decodeSegment);
  switch (section) {
    case "":
      return <HomePage />;
    case "tasks":
      return id ? <TaskPage key={id} id={id} tab={tab} /> : <TasksPage />;
    case "sweeps":
      return id ? <SweepPage key={id} id={id} /> : <SweepsPage />;
    case "compare":
      return <ComparePage />;
    case "start":
      return <StartPage />;
    case "cluster":
      return <ClusterPage />;
    case "admin":
      return <AdminPage tab={id} />;
    case "account":
      return <AccountPage />;
    default:
      return (
        <>
          <PageHeader title="No such page" />
          <Empty>
            The dashboard has no page at this address. <a href="/">Go home</a>.
          </Empty>
        </>
      );
  }
}

function SignedInApp({ onLoaded }: { onLoaded: () => void }): JSX.Element {
  const path = useUrl().pathname;
  const account = useQuery("account", loadAccount, { task: false });
  if (account.data) onLoaded();
  useEffect(() => {
    const lifetime = new AbortController();
    void followChanges(lifetime.signal);
    return () => lifetime.abort();
  }, []);

  return (
    <AccountContext.Provider value={account.data}>
      <Navigation account={account.data} />
      <main id="content" tabIndex={-1}>
        <ConnectionBanner />
        <Loaded query={account}>{() => viewFor(path)}</Loaded>
        <ActionDialog />
        <Notices />
      </main>
    </AccountContext.Provider>
  );
}

export function App(): JSX.Element {
  const isSigningIn = useUrl().pathname.startsWith("/sign-in");
  const hasNoSession = useObservable(isSignedOut);
  const hadSession = useRef(false);
  return (
    <div onClick={followInternalLink}>
      {isSigningIn || hasNoSession ? (
        <SignInPage hadSession={hadSession.current} />
      ) : (
        <SignedInApp onLoaded={() => (hadSession.current = true)} />
      )}
    </div>
  );
}
