// Shows the bar at the top of every page, and the banner that reports a lost connection.

import type { JSX } from "preact";
import type { Account } from "../account";
import { isDisconnected } from "../live/changes";
import { useUrl } from "../live/location";
import { useObservable } from "../live/observable";
import { switchTheme } from "./theme";

export function Logo(): JSX.Element {
  return <img src={document.querySelector<HTMLLinkElement>("link[rel=icon]")?.href} alt="" width={22} height={22} />;
}

export function Navigation({ account }: { account?: Account }): JSX.Element {
  const section = `/${useUrl().pathname.split("/")[1]}`;
  const link = (path: string, title: string): JSX.Element => (
    <a href={path} aria-current={path === section ? "page" : undefined}>
      {title}
    </a>
  );
  return (
    <header class="top-bar">
      <a class="skip-link" href="#content">
        Skip to the content
      </a>
      <span class="brand">
        <Logo /> Marshalyard
      </span>
      <nav class="tabs" aria-label="Main">
        {link("/", "Home")}
        {link("/tasks", "Tasks")}
        {link("/sweeps", "Sweeps")}
        {link("/cluster", "Cluster")}
        {account && (account.isClusterAdmin || account.administered.length > 0) && link("/admin", "Admin")}
      </nav>
      <div class="buttons">
        <a class="button primary" href="/start">
          Start
        </a>
        <button class="quiet" onClick={switchTheme} aria-label="Switch between the light and the dark theme">
          <svg viewBox="0 0 16 16" width="16" height="16" aria-hidden="true">
            <circle cx="8" cy="8" r="6.5" fill="none" stroke="currentColor" stroke-width="1.5" />
            <path d="M8 1.5a6.5 6.5 0 0 1 0 13z" fill="currentColor" />
          </svg>
        </button>
        {account && (
          <a class="account-link" href="/account">
            {account.name}
          </a>
        )}
      </div>
    </header>
  );
}

export function ConnectionBanner(): JSX.Element {
  return (
    <div class="banner" role="status">
      {useObservable(isDisconnected) && (
        <p class="callout waiting">
          The connection to the server is lost, so this page may be out of date. Reconnecting…
        </p>
      )}
    </div>
  );
}
