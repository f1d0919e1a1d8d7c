// Loads a large library only when a view needs it, which keeps the first page small.

import { Code, ConnectError } from "@connectrpc/connect";
import { type Query, useQuery } from "../live/use-query";

/** Loads a module with `load`, which must be a dynamic import. */
export function useModule<Module>(load: () => Promise<Module>): Query<Module> {
  const loadOrReload = async (signal: AbortSignal): Promise<Module> => {
    try {
      return await load();
    } catch (error) {
      // A browser remembers a failed import, and an upgraded server no longer has this version's files. Loading the
      // page again mends both, and loses nothing, because the URL holds the view.
      const page = await fetch("/", { signal }).catch(() => undefined);
      if (page?.ok && performance.now() > 10_000) location.reload();
      throw ConnectError.from(error, Code.Unknown);
    }
  };
  return useQuery("module", loadOrReload, { loadsOnce: true });
}
