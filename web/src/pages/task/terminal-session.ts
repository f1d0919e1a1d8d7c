// Connects an xterm.js terminal to a shell in a task. This module is loaded on demand.

import type { MessageInitShape } from "@bufbuild/protobuf";
import type { ExecRequestSchema } from "@proto/task_service_pb";
import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import "@xterm/xterm/css/xterm.css";
import { api } from "../../api/clients";

const SHELL_COMMAND = ["sh", "-c", "export TERM=xterm-256color; command -v bash >/dev/null && exec bash; exec sh"];
/** A long paste is sent in parts, because the server limits the size of a WebSocket's message. */
const MAX_INPUT_BYTES = 16 << 10;

type ExecRequest = MessageInitShape<typeof ExecRequestSchema>;

/**
 * Opens the terminal. xterm.js creates style elements, which the page's Content-Security-Policy allows only by nonce.
 */
function openWithStyleNonce(terminal: Terminal, container: HTMLElement): void {
  const createElement = document.createElement.bind(document);
  document.createElement = (tag: string) =>
    Object.assign(createElement(tag), { nonce: document.documentElement.dataset.styleNonce });
  try {
    terminal.open(container);
  } finally {
    Reflect.deleteProperty(document, "createElement");
  }
}

/** Returns the requests of the call: the first request, and then what the user types and each change of size. */
function requestsFrom(terminal: Terminal, target: { taskId: string; replica: string }): ReadableStream<ExecRequest> {
  return new ReadableStream({
    start(requests) {
      requests.enqueue({
        ...target,
        command: SHELL_COMMAND,
        terminal: { columns: terminal.cols, rows: terminal.rows },
      });
      terminal.onResize(({ cols, rows }) => requests.enqueue({ terminal: { columns: cols, rows } }));
      terminal.onData((text) => {
        const bytes = new TextEncoder().encode(text);
        for (let start = 0; start < bytes.length; start += MAX_INPUT_BYTES) {
          requests.enqueue({ stdin: bytes.subarray(start, start + MAX_INPUT_BYTES) });
        }
      });
    },
  });
}

/** Safari cannot iterate over a ReadableStream by itself. */
async function* iterate<Item>(stream: ReadableStream<Item>): AsyncGenerator<Item> {
  const reader = stream.getReader();
  for (let result = await reader.read(); !result.done; result = await reader.read()) yield result.value;
}

/** Runs a shell, and returns its exit code. The terminal stays in `container` until `signal` is aborted. */
export async function runTerminal(
  container: HTMLElement,
  taskId: string,
  replica: string,
  signal: AbortSignal,
): Promise<number | undefined> {
  const terminal = new Terminal({
    fontSize: 13,
    fontFamily: getComputedStyle(container).fontFamily,
    theme: { background: "#12161c" },
    minimumContrastRatio: 4.5,
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  openWithStyleNonce(terminal, container);
  fit.fit();
  // The shell gets the Tab key, so the keyboard needs another way out of the terminal.
  terminal.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
  terminal.focus();
  const resizeObserver = new ResizeObserver(() => fit.fit());
  resizeObserver.observe(container);
  signal.addEventListener("abort", () => {
    resizeObserver.disconnect();
    terminal.dispose();
  });

  const requests = iterate(requestsFrom(terminal, { taskId, replica }));
  let exitCode: number | undefined;
  for await (const reply of api.tasks.exec(requests, { signal })) {
    terminal.write(reply.stdout);
    exitCode = reply.exitCode;
  }
  return exitCode;
}
