// Provides the parts that pages are built from, including the loading, empty and error states.

import type { ComponentChildren, JSX } from "preact";
import { describeError } from "../api/errors";
import { useTitle } from "../live/location";
import type { Query } from "../live/use-query";

interface WithChildren {
  children?: ComponentChildren;
}

/** A page's heading. The children are the page's buttons. */
export function PageHeader({
  title,
  badge,
  children,
}: WithChildren & { title: string; badge?: ComponentChildren }): JSX.Element {
  useTitle(title);
  return (
    <div class="page-header">
      <h1>{title}</h1>
      {badge}
      <div class="buttons">{children}</div>
    </div>
  );
}

export function Card({
  title,
  tools,
  children,
}: WithChildren & { title: string; tools?: ComponentChildren }): JSX.Element {
  return (
    <section class="card">
      <div class="card-header">
        <h2>{title}</h2>
        <div class="buttons">{tools}</div>
      </div>
      {children}
    </section>
  );
}

export function Loading(): JSX.Element {
  return (
    <p class="placeholder loading" role="status">
      Loading…
    </p>
  );
}

export function Empty({ children }: WithChildren): JSX.Element {
  return <p class="placeholder">{children}</p>;
}

export function Problem({ children }: WithChildren): JSX.Element {
  return (
    <p class="callout problem" role="alert">
      {children}
    </p>
  );
}

/** Shows a query's data through `children`, or else the query's error, or that it is loading. */
export function Loaded<Data>({
  query,
  children,
}: {
  query: Query<Data>;
  children: (data: Data) => ComponentChildren;
}): JSX.Element {
  if (query.data !== undefined) return <>{children(query.data)}</>;
  return query.error === undefined ? <Loading /> : <Problem>{describeError(query.error)}</Problem>;
}

/** Links to the parts of a page. Each tab has a title, and the last segment of its path. */
export function Tabs({
  basePath,
  tabs,
  current,
}: {
  basePath: string;
  tabs: { path: string; title: string }[];
  current: string;
}): JSX.Element {
  return (
    <nav class="tabs" aria-label="Parts of this page">
      {tabs.map(({ path, title }) => (
        <a
          key={path}
          href={path ? `${basePath}/${path}` : basePath}
          aria-current={path === current ? "page" : undefined}
        >
          {title}
        </a>
      ))}
    </nav>
  );
}

/** Shows named values side by side, and leaves out those that are empty. */
export function Facts({ facts }: { facts: Record<string, ComponentChildren> }): JSX.Element {
  return (
    <dl class="facts">
      {Object.entries(facts)
        .filter(([, value]) => Boolean(value))
        .map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
    </dl>
  );
}

/** Shows preformatted text, which can be scrolled by keyboard. */
export function CodeBlock({ text }: { text: string }): JSX.Element {
  return (
    <pre class="code" tabIndex={0}>
      {text}
    </pre>
  );
}
