// Downloads a task's file, or a folder as a tar archive.

import { api } from "../../api/clients";

const TAR_BLOCK_BYTES = 512;
/** The data is handed to the browser in parts of this size, which the browser may keep on disk. */
const PART_BYTES = 16 << 20;

async function fetchArchive(taskId: string, path: string): Promise<Blob> {
  const parts: Blob[] = [];
  let chunks: Uint8Array<ArrayBuffer>[] = [];
  let chunkBytes = 0;
  for await (const { data } of api.tasks.downloadFiles({ taskId, path })) {
    chunks.push(data.slice());
    chunkBytes += data.length;
    if (chunkBytes >= PART_BYTES) {
      parts.push(new Blob(chunks));
      chunks = [];
      chunkBytes = 0;
    }
  }
  return new Blob([...parts, ...chunks]);
}

/**
 * Returns the contents of the first regular file in a tar archive. Entries that hold a long name may come before it.
 */
async function firstFileIn(archive: Blob): Promise<Blob> {
  for (let offset = 0; offset + TAR_BLOCK_BYTES <= archive.size;) {
    const header = new Uint8Array(await archive.slice(offset, offset + TAR_BLOCK_BYTES).arrayBuffer());
    const sizeField = header.subarray(124, 136);
    // A size of 8 GiB or more is binary, and any other size is octal.
    const size =
      sizeField[0] === 0x80
        ? sizeField.subarray(1).reduce((total, byte) => total * 256 + byte, 0)
        : parseInt(new TextDecoder().decode(sizeField), 8);
    const start = offset + TAR_BLOCK_BYTES;
    if (header[156] === "0".charCodeAt(0)) return archive.slice(start, start + size);
    offset = start + Math.ceil(size / TAR_BLOCK_BYTES) * TAR_BLOCK_BYTES;
  }
  throw new Error("that is not a regular file");
}

export async function download(taskId: string, path: string, name: string, isFolder: boolean): Promise<void> {
  const archive = await fetchArchive(taskId, path);
  // The type keeps the browser from ever showing the file as a page of the dashboard's origin.
  const contents = new Blob([isFolder ? archive : await firstFileIn(archive)], { type: "application/octet-stream" });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(contents);
  link.download = isFolder ? `${name}.tar` : name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
