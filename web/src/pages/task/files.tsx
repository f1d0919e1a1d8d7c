// Lists a folder of a task, from which files can be downloaded.

import type { Task } from "@proto/task_pb";
import type { FileEntry } from "@proto/task_service_pb";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { api } from "../../api/clients";
import { useUrl } from "../../live/location";
import { useQuery } from "../../live/use-query";
import { ActionButton } from "../../ui/actions";
import { formatBytes, formatTime } from "../../ui/format";
import { Card, Loaded } from "../../ui/layout";
import { ShowMore, Table } from "../../ui/table";
import { download } from "./download";

const ROWS_PER_STEP = 200;

/** Returns a folder's entries, with its folders first. */
async function listFolder(taskId: string, path: string, signal: AbortSignal): Promise<FileEntry[]> {
  const entries: FileEntry[] = [];
  for await (const reply of api.tasks.listFiles({ taskId, path }, { signal })) entries.push(...reply.entries);
  const { compare } = new Intl.Collator(undefined, { numeric: true });
  return entries.sort((left, right) => Number(right.folder) - Number(left.folder) || compare(left.name, right.name));
}

export function FilesTab({ task }: { task: Task }): JSX.Element {
  const url = useUrl();
  const path = url.searchParams.get("path") ?? ".";
  const [rowLimit, setRowLimit] = useState(ROWS_PER_STEP);
  const [refreshCount, setRefreshCount] = useState(0);
  // Listing the files of a task that has ended may start a pod, so the list is not kept current.
  const entries = useQuery([task.id, task.state, path, refreshCount], (signal) => listFolder(task.id, path, signal), {
    loadsOnce: true,
  });

  const linkTo = (folder: string): string => `${url.pathname}?${new URLSearchParams({ path: folder }).toString()}`;
  const upLink = path.includes("/") && (
    <a class="button" href={linkTo(path.slice(0, path.lastIndexOf("/")) || "/")}>
      Up
    </a>
  );
  const nameCell = ({ name, folder }: FileEntry) => (folder ? <a href={linkTo(`${path}/${name}`)}>{name}/</a> : name);
  const downloadCell = ({ name, folder, link }: FileEntry) =>
    !link && (
      <ActionButton action={() => download(task.id, `${path}/${name}`, name, folder)}>
        {folder ? "Download as tar" : "Download"}
      </ActionButton>
    );
  return (
    <Card
      title={path === "." ? "The folder that the task starts in" : path}
      tools={
        <>
          {upLink} <button onClick={() => setRefreshCount(refreshCount + 1)}>Refresh</button>
        </>
      }
    >
      <Loaded query={entries}>
        {(rows) => (
          <>
            <Table
              label="Files"
              rows={rows.slice(0, rowLimit)}
              keyOf={(entry) => entry.name}
              empty="The folder is empty."
              columns={[
                { title: "Name", style: "text", cell: nameCell },
                {
                  title: "Size",
                  style: "number",
                  cell: ({ folder, link, size }) => (link ? "A link" : !folder && formatBytes(size)),
                },
                { title: "Changed", style: "number detail", cell: ({ changeTime }) => formatTime(changeTime) },
                { title: "Actions", style: "actions", cell: downloadCell },
              ]}
            />
            {rows.length > rowLimit && <ShowMore onClick={() => setRowLimit(rowLimit + ROWS_PER_STEP)} />}
          </>
        )}
      </Loaded>
    </Card>
  );
}
