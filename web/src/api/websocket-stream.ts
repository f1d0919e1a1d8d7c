// Runs a streaming call over a WebSocket. `src/server/dashboard/websocket_calls.rs` describes the messages.

import {
  type DescMessage,
  type DescMethodStreaming,
  type MessageInitShape,
  type MessageShape,
  create,
  fromBinary,
  toBinary,
} from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";

/** The server sends something every ten seconds, so a longer silence means that the connection has died. */
const SILENCE_TIMEOUT_MS = 25_000;
/** A gRPC message starts with one byte of flags and four bytes of length. */
const PREFIX_BYTES = 5;

/** What a socket has received and the caller has not read yet. A string is the call's status. */
class Inbox {
  private items: (ArrayBuffer | string)[] = [];
  private failure?: ConnectError;
  private wake = (): void => {};

  add(item: ArrayBuffer | string): void {
    this.items.push(item);
    this.wake();
  }

  fail(message: string, code = Code.Unavailable): void {
    this.failure ??= new ConnectError(message, code);
    this.wake();
  }

  async next(): Promise<ArrayBuffer | string> {
    for (;;) {
      const item = this.failure?.code === Code.Canceled ? undefined : this.items.shift();
      if (item !== undefined) return item;
      if (this.failure) throw this.failure;
      const timer = setTimeout(() => this.fail("the server has stopped answering"), SILENCE_TIMEOUT_MS);
      await new Promise<void>((resolve) => (this.wake = resolve));
      clearTimeout(timer);
    }
  }
}

function withPrefix(message: Uint8Array): Uint8Array<ArrayBuffer> {
  const framed = new Uint8Array(PREFIX_BYTES + message.length);
  new DataView(framed.buffer).setUint32(1, message.length);
  framed.set(message, PREFIX_BYTES);
  return framed;
}

/** Yields the messages of the response body, beginning with the bytes in `first`. Throws if the call fails. */
async function* readMessages(inbox: Inbox, first: ArrayBuffer | string): AsyncGenerator<Uint8Array> {
  let unread = new Uint8Array();
  let item = first;
  for (; typeof item !== "string"; item = await inbox.next()) {
    const joined = new Uint8Array(unread.length + item.byteLength);
    joined.set(unread);
    joined.set(new Uint8Array(item), unread.length);
    unread = joined;
    while (unread.length >= PREFIX_BYTES) {
      const end = PREFIX_BYTES + new DataView(unread.buffer, unread.byteOffset).getUint32(1);
      if (unread.length < end) break;
      yield unread.subarray(PREFIX_BYTES, end);
      unread = unread.subarray(end);
    }
  }
  throwIfFailed(item);
}

function throwIfFailed(statusText: string): void {
  const status = JSON.parse(statusText) as { code: Code | 0; message: string };
  if (status.code !== 0) throw new ConnectError(status.message, status.code);
}

/** Starts a call, and returns its replies once the server has accepted the call. */
export async function openStream<I extends DescMessage, O extends DescMessage>(
  method: DescMethodStreaming<I, O>,
  authorization: string,
  requests: AsyncIterable<MessageInitShape<I>>,
  signal: AbortSignal | undefined,
): Promise<AsyncIterable<MessageShape<O>>> {
  signal?.throwIfAborted();
  const socket = new WebSocket(
    `${location.origin.replace("http", "ws")}/stream/${method.parent.typeName}/${method.name}`,
  );
  const inbox = new Inbox();
  const listeners = new AbortController();
  const close = (): void => {
    listeners.abort();
    socket.close();
  };
  const failAndClose = (message: string, code?: Code) => (): void => {
    inbox.fail(message, code);
    close();
  };
  const sendRequests = async (): Promise<void> => {
    socket.send(authorization);
    for await (const request of requests) {
      if (socket.readyState !== WebSocket.OPEN) return;
      socket.send(withPrefix(toBinary(method.input, create(method.input, request))));
    }
    if (socket.readyState === WebSocket.OPEN) socket.send("end");
  };

  socket.binaryType = "arraybuffer";
  socket.onopen = () => void sendRequests();
  socket.onmessage = (event: MessageEvent<ArrayBuffer | string>) => inbox.add(event.data);
  socket.onclose = failAndClose("the connection to the server was lost");
  signal?.addEventListener("abort", failAndClose("the call was cancelled", Code.Canceled), {
    signal: listeners.signal,
  });
  addEventListener("offline", failAndClose("the network is down"), { signal: listeners.signal });

  let first: ArrayBuffer | string;
  try {
    first = await inbox.next();
    if (typeof first === "string") throwIfFailed(first);
  } catch (error) {
    close();
    throw error;
  }
  return (async function* () {
    try {
      for await (const message of readMessages(inbox, first)) yield fromBinary(method.output, message);
    } finally {
      close();
    }
  })();
}
