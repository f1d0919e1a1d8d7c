// Keeps the page's URL, which holds the current view and its filters.

import { useEffect } from "preact/hooks";
import { Observable, useObservable } from "./observable";

const currentUrl = new Observable(new URL(location.href));
addEventListener("popstate", () => currentUrl.set(new URL(location.href)));

export function useUrl(): URL {
  return useObservable(currentUrl);
}

/** Shows another view. With `replace`, the current view leaves the browser's history. */
export function navigate(href: string, mode: "push" | "replace" = "push"): void {
  if (mode === "push") {
    history.pushState(null, "", href);
    scrollTo(0, 0);
  } else {
    history.replaceState(null, "", href);
  }
  currentUrl.set(new URL(location.href));
}

/** Sets parameters of the URL's query. An empty value removes its parameter. */
export function setUrlParameters(values: Record<string, string>): void {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(values)) {
    if (value === "") url.searchParams.delete(name);
    else url.searchParams.set(name, value);
  }
  navigate(url.href, "replace");
}

/** Turns a plain click on a link within the dashboard into a change of view. */
export function followInternalLink(event: MouseEvent): void {
  const link = event.target instanceof Element ? event.target.closest("a") : null;
  const isPlainClick = event.button === 0 && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
  if (link?.getAttribute("href")?.startsWith("/") && isPlainClick) {
    event.preventDefault();
    navigate(link.href);
  }
}

export function useTitle(title: string): void {
  useEffect(() => {
    document.title = `${title} · Marshalyard`;
  }, [title]);
}
