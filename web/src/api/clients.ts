// Creates the clients of the public API. Unary calls use gRPC-Web, and streams use WebSockets.

import { Code, type Transport, createClient } from "@connectrpc/connect";
import { createGrpcWebTransport } from "@connectrpc/connect-web";
import { AclService } from "@proto/acl_service_pb";
import { ClusterService } from "@proto/cluster_service_pb";
import { IdentityService } from "@proto/identity_service_pb";
import { JobService } from "@proto/job_service_pb";
import { NotebookService } from "@proto/notebook_service_pb";
import { ShellService } from "@proto/shell_service_pb";
import { SignInService } from "@proto/sign_in_service_pb";
import { TaskService } from "@proto/task_service_pb";
import { TemplateService } from "@proto/template_service_pb";
import { TensorboardService } from "@proto/tensorboard_service_pb";
import { Observable } from "../live/observable";
import { hasCode } from "./errors";
import { pageKey } from "./page-key";
import { openStream } from "./websocket-stream";

const CALL_TIMEOUT_MS = 30_000;

/** Becomes true when the server refuses this browser's session, or finds none. */
export const isSignedOut = new Observable(false);

const grpcWeb = createGrpcWebTransport({ baseUrl: location.origin });

function noticeSignOut(error: unknown): never {
  if (hasCode(error, Code.Unauthenticated)) isSignedOut.set(true);
  throw error;
}

const sessionTransport: Transport = {
  unary(method, signal, _timeoutMs, _header, input) {
    const header = { authorization: `Session ${pageKey()}` };
    return grpcWeb.unary(method, signal, CALL_TIMEOUT_MS, header, input).catch(noticeSignOut);
  },
  async stream(method, signal, _timeoutMs, _header, input) {
    const message = await openStream(method, `Session ${pageKey()}`, input, signal).catch(noticeSignOut);
    return { stream: true, service: method.parent, method, message, header: new Headers(), trailer: new Headers() };
  },
};

/** The clients that call in this browser's session. */
export const api = {
  acl: createClient(AclService, sessionTransport),
  cluster: createClient(ClusterService, sessionTransport),
  identity: createClient(IdentityService, sessionTransport),
  jobs: createClient(JobService, sessionTransport),
  notebooks: createClient(NotebookService, sessionTransport),
  shells: createClient(ShellService, sessionTransport),
  tasks: createClient(TaskService, sessionTransport),
  templates: createClient(TemplateService, sessionTransport),
  tensorboards: createClient(TensorboardService, sessionTransport),
};

/** The clients for signing in, which send no session. */
export const anonymousApi = {
  identity: createClient(IdentityService, grpcWeb),
  signIn: createClient(SignInService, grpcWeb),
};
