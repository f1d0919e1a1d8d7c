// Reads the pages of a list call.

const MAX_PAGE_SIZE = 1000;

/** The first items of a list, and whether more may follow. */
export interface Listing<Item> {
  items: Item[];
  hasMore: boolean;
}

/** Reads pages until it has `limit` items or the list ends. A page may be short without being the last. */
export async function readPages<Reply extends { nextPageToken: string }, Item>(
  list: (page: { pageSize: number; pageToken: string }) => Promise<Reply>,
  itemsOf: (reply: Reply) => Item[],
  limit = Infinity,
): Promise<Listing<Item>> {
  const items: Item[] = [];
  let pageToken = "";
  do {
    const reply = await list({ pageSize: Math.min(MAX_PAGE_SIZE, limit - items.length), pageToken });
    items.push(...itemsOf(reply));
    pageToken = reply.nextPageToken;
  } while (pageToken !== "" && items.length < limit);
  return { items, hasMore: pageToken !== "" };
}
