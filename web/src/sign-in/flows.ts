// Signs this browser in: with an identity provider, with a one-time link, or with a token.

import { anonymousApi, isSignedOut } from "../api/clients";
import { pageKey } from "../api/page-key";
import { navigate } from "../live/location";
import { showNotice } from "../ui/actions";

export const CALLBACK_PATH = "/sign-in/callback";
export const LINK_PATH = "/sign-in/link";
const FLOW_STORAGE_KEY = "yard-sign-in";

/** What a tab remembers while it is at the identity provider. */
interface PendingFlow {
  flow: string;
  state: string;
  returnPath: string;
}

/** The tabs of one browser share a session, so a sign-in in one tab serves the other tabs too. */
const signIns = new BroadcastChannel("yard-sign-in");
signIns.onmessage = () => isSignedOut.set(false);

function currentViewPath(): string {
  return location.pathname.startsWith("/sign-in") ? "/" : location.pathname + location.search;
}

async function finish(
  request: { flow: string; code: string } | { linkSecret: string; replaceOtherUser: boolean },
  path: string,
): Promise<void> {
  const { notices } = await anonymousApi.signIn.finishSignIn({ ...request, pageKey: pageKey() });
  notices.forEach((notice) => showNotice(notice, "problem"));
  signIns.postMessage("signed in");
  isSignedOut.set(false);
  navigate(location.origin + path, "replace");
}

/** Sends the browser to the identity provider, which sends it back to `CALLBACK_PATH`. */
export async function startProviderSignIn(provider: string): Promise<void> {
  const redirectUri = location.origin + CALLBACK_PATH;
  const { url, flow, state } = await anonymousApi.signIn.startSignIn({ provider, redirectUri });
  const pending: PendingFlow = { flow, state, returnPath: currentViewPath() };
  sessionStorage.setItem(FLOW_STORAGE_KEY, JSON.stringify(pending));
  location.assign(url);
}

/** Finishes the sign-in that this tab started, with the query that the identity provider sent back. */
export async function finishProviderSignIn(query: URLSearchParams): Promise<void> {
  const pending = JSON.parse(sessionStorage.getItem(FLOW_STORAGE_KEY) ?? "null") as PendingFlow | null;
  sessionStorage.removeItem(FLOW_STORAGE_KEY);
  if (pending === null || pending.state !== query.get("state"))
    throw new Error("this tab did not start that sign-in; start again");

  const code = query.get("code");
  if (code === null)
    throw new Error(`the identity provider refused: ${query.get("error_description") ?? query.get("error")}`);
  await finish({ flow: pending.flow, code }, pending.returnPath);
}

/** Uses a link. If this browser is signed in as another user, the call fails unless `replaceOtherUser` is set. */
export function signInWithLink(linkSecret: string, replaceOtherUser: boolean): Promise<void> {
  return finish({ linkSecret, replaceOtherUser }, currentViewPath());
}

/** Exchanges a token for a session. The page does not keep the token. */
export async function signInWithToken(token: string): Promise<void> {
  if (!/^[\x21-\x7e]+$/.test(token))
    throw new Error("a token has only letters, digits and punctuation; paste it again");
  const link = await anonymousApi.identity.createSignInLink({}, { headers: { authorization: `Bearer ${token}` } });
  await signInWithLink(link.secret, true);
}
