// Shows the ways to sign in, and finishes a sign-in that the URL carries.

import { Code } from "@connectrpc/connect";
import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import { anonymousApi } from "../api/clients";
import { describeError, hasCode } from "../api/errors";
import { navigate, useTitle } from "../live/location";
import { useQuery } from "../live/use-query";
import { Loaded, Loading, Problem } from "../ui/layout";
import { Logo } from "../ui/navigation";
import {
  CALLBACK_PATH,
  LINK_PATH,
  finishProviderSignIn,
  signInWithLink,
  signInWithToken,
  startProviderSignIn,
} from "./flows";

function TokenForm({ onSubmit }: { onSubmit: (token: string) => void }): JSX.Element {
  const [token, setToken] = useState("");
  const submit = (event: Event): void => {
    event.preventDefault();
    onSubmit(token.trim());
  };
  return (
    <form class="stack" onSubmit={submit}>
      <label class="field">
        Token
        <input
          type="password"
          required
          autocomplete="off"
          value={token}
          onInput={(event) => setToken(event.currentTarget.value)}
        />
      </label>
      <button>Sign in with a token</button>
      <p class="muted">
        If <code>yard</code> works on this machine, <code>yard dashboard</code> signs you in. Otherwise an admin can
        make you a token.
      </p>
    </form>
  );
}

/** `hadSession` says that this page was signed in until now. */
export function SignInPage({ hadSession }: { hadSession: boolean }): JSX.Element {
  useTitle("Sign in");
  const [arrival] = useState(() => new URL(location.href));
  const [unconfirmedLink, setUnconfirmedLink] = useState("");
  const [isBusy, setIsBusy] = useState(arrival.pathname === CALLBACK_PATH || arrival.pathname === LINK_PATH);
  const [problem, setProblem] = useState("");
  const providers = useQuery("providers", (signal) => anonymousApi.signIn.listSignInProviders({}, { signal }));

  const attempt = (signIn: Promise<void>): void => {
    setIsBusy(true);
    setUnconfirmedLink("");
    signIn.catch((error: unknown) => setProblem(describeError(error))).finally(() => setIsBusy(false));
  };
  useEffect(() => {
    if (!isBusy) return;
    // The secret in the URL must not stay in the browser's history.
    navigate("/sign-in", "replace");
    if (arrival.pathname === CALLBACK_PATH) {
      attempt(finishProviderSignIn(arrival.searchParams));
    } else if (document.documentElement.dataset.isOpenedByUser === "true") {
      const askIfOtherUser = (error: unknown): never => {
        if (hasCode(error, Code.FailedPrecondition)) setUnconfirmedLink(arrival.hash.slice(1));
        throw error;
      };
      attempt(signInWithLink(arrival.hash.slice(1), false).catch(askIfOtherUser));
    } else {
      // Another page may have sent the browser here, to make the user work in someone else's account.
      setUnconfirmedLink(arrival.hash.slice(1));
      setIsBusy(false);
    }
  }, []);

  return (
    <main class="sign-in card stack">
      <h1>
        <Logo /> Marshalyard
      </h1>
      {hadSession && <p class="callout">Your session has ended. Sign in again to go on where you were.</p>}
      {problem && <Problem>{problem}</Problem>}
      {isBusy && <Loading />}
      {unconfirmedLink && (
        <>
          <p>
            This link signs you in as the person who made it. Go on only if you have just run{" "}
            <code>yard dashboard</code> yourself.
          </p>
          <button class="primary" onClick={() => attempt(signInWithLink(unconfirmedLink, true))}>
            Sign in with this link
          </button>
          <a href="/">Do not use the link</a>
        </>
      )}
      {!isBusy && !unconfirmedLink && (
        <Loaded query={providers}>
          {(reply) => (
            <>
              {reply.providers.map(({ name }) => (
                <button key={name} class="primary" onClick={() => attempt(startProviderSignIn(name))}>
                  Sign in with {name}
                </button>
              ))}
              <TokenForm onSubmit={(token) => attempt(signInWithToken(token))} />
            </>
          )}
        </Loaded>
      )}
    </main>
  );
}
