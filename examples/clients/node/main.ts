// Reads an error's details, runs a job and follows its events, and launches a notebook.

import { randomUUID } from "node:crypto";
import { finished } from "node:stream/promises";
import { setTimeout } from "node:timers/promises";

import { credentials, Metadata, type ServiceError, status } from "@grpc/grpc-js";

import { BadRequest } from "./generated/error_details.js";
import type { Event } from "./generated/marshalyard/v1/event.js";
import { JobServiceClient, SubmitJobRequest, type SubmitJobResponse } from "./generated/marshalyard/v1/job_service.js";
import * as notebooks from "./generated/marshalyard/v1/notebook_service.js";
import { TaskSpec } from "./generated/marshalyard/v1/spec.js";
import { TaskState } from "./generated/marshalyard/v1/task.js";
import * as tasks from "./generated/marshalyard/v1/task_service.js";
import { Status } from "./generated/status.js";

const address = process.env.YARD_ADDRESS ?? "127.0.0.1:50051";
const security = credentials.createInsecure(); // For a server with TLS: credentials.createSsl()
const login = new Metadata();
login.set("authorization", `Bearer ${process.env.YARD_TOKEN ?? ""}`);

const jobService = new JobServiceClient(address, security);
const taskService = new tasks.TaskServiceClient(address, security);
const notebookService = new notebooks.NotebookServiceClient(address, security);

function reply<T>(call: (done: (error: ServiceError | null, reply: T) => void) => void): Promise<T> {
  return new Promise((resolve, reject) => call((error, value) => (error ? reject(error) : resolve(value))));
}

/** With the request id, the same request can be sent again and makes no second job. */
async function submit(spec: TaskSpec): Promise<string> {
  const request = SubmitJobRequest.create({ spec, requestId: randomUUID() });
  return (await reply<SubmitJobResponse>((done) => jobService.submitJob(request, login, done))).job!.task!.id;
}

function violations(error: ServiceError): string[] {
  return error.metadata
    .get("grpc-status-details-bin")
    .flatMap((bytes) => Status.decode(bytes as Buffer).details)
    .filter((detail) => detail.typeUrl.endsWith("/google.rpc.BadRequest"))
    .flatMap((detail) => BadRequest.decode(detail.value).fieldViolations)
    .map((violation) => `${violation.field}: ${violation.description}`);
}

/** Each event once, until the task has ended, however often the connection breaks. */
async function* events(taskId: string): AsyncGenerator<Event> {
  const request = tasks.WatchEventsRequest.create({ taskId });
  for (;;) {
    try {
      for await (const message of taskService.watchEvents(request, login) as AsyncIterable<tasks.WatchEventsResponse>) {
        request.cursor = message.cursor;
        if (message.event) yield message.event;
      }
      return;
    } catch (error) {
      if ((error as ServiceError).code !== status.UNAVAILABLE) throw error;
      console.log("reconnecting in a second");
      await setTimeout(1000);
    }
  }
}

async function notebookLink(): Promise<string> {
  const request = notebooks.LaunchNotebookRequest.create();
  const launched = await reply<notebooks.LaunchNotebookResponse>((done) =>
    notebookService.launchNotebook(request, login, done),
  );
  const taskId = launched.notebook!.task!.id;
  // The stream ends when the notebook answers, and fails with the reason if it never will.
  await finished(taskService.watchReadiness({ taskId }, login).resume());
  const wanted = tasks.CreateOpenLinkRequest.create({ taskId });
  return (await reply<tasks.CreateOpenLinkResponse>((done) => taskService.createOpenLink(wanted, login, done))).url;
}

await submit(TaskSpec.create({ script: "true", resources: { memory: "16GB" } })).catch((error: ServiceError) => {
  if (error.code !== status.INVALID_ARGUMENT) throw error;
  console.log("refused", ...violations(error));
});

const job = await submit(TaskSpec.create({ name: "from Node", script: "echo hello; sleep 3" }));
console.log("job", job);
for await (const event of events(job)) {
  console.log(`event ${TaskState[event.state].replace("TASK_STATE_", "")}: ${event.message}`);
}
console.log("notebook", await notebookLink());
