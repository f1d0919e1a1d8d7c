"""Reads an error's details, runs a job and follows its events, and launches a notebook."""

import os
import time
import uuid
from collections.abc import Iterator

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from marshalyard.v1 import job_service_pb2 as jobs
from marshalyard.v1 import notebook_service_pb2 as notebooks
from marshalyard.v1 import task_service_pb2 as tasks
from marshalyard.v1.event_pb2 import Event
from marshalyard.v1.job_service_pb2_grpc import JobServiceStub
from marshalyard.v1.notebook_service_pb2_grpc import NotebookServiceStub
from marshalyard.v1.spec_pb2 import Resources, TaskSpec
from marshalyard.v1.task_pb2 import TaskState
from marshalyard.v1.task_service_pb2_grpc import TaskServiceStub

# For a server with TLS: grpc.secure_channel(address, grpc.ssl_channel_credentials())
channel = grpc.insecure_channel(os.environ.get("YARD_ADDRESS", "127.0.0.1:50051"))
login = [("authorization", f"Bearer {os.environ['YARD_TOKEN']}")]


def submit(spec: TaskSpec) -> str:
    """With the request id, the same request can be sent again and makes no second job."""
    request = jobs.SubmitJobRequest(spec=spec, request_id=str(uuid.uuid4()))
    reply: jobs.SubmitJobResponse = JobServiceStub(channel).SubmitJob(request, metadata=login)
    return reply.job.task.id


def violations(error: grpc.RpcError) -> Iterator[str]:
    status = rpc_status.from_call(error)
    for detail in status.details if status else []:
        bad = error_details_pb2.BadRequest()
        if detail.Unpack(bad):
            yield from (f"{violation.field}: {violation.description}" for violation in bad.field_violations)


def events(task_id: str) -> Iterator[Event]:
    """Each event once, until the task has ended, however often the connection breaks."""
    request = tasks.WatchEventsRequest(task_id=task_id)
    while True:
        try:
            for message in TaskServiceStub(channel).WatchEvents(request, metadata=login):
                request.cursor = message.cursor
                if not message.heartbeat:
                    yield message.event
            return
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            print("reconnecting in a second", flush=True)
            time.sleep(1)


def notebook_link() -> str:
    reply = NotebookServiceStub(channel).LaunchNotebook(notebooks.LaunchNotebookRequest(), metadata=login)
    task_id, service = reply.notebook.task.id, TaskServiceStub(channel)
    # The stream ends when the notebook answers, and fails with the reason if it never will.
    list(service.WatchReadiness(tasks.WatchReadinessRequest(task_id=task_id), metadata=login))
    link: tasks.CreateOpenLinkResponse = service.CreateOpenLink(
        tasks.CreateOpenLinkRequest(task_id=task_id), metadata=login
    )
    return link.url


def main() -> None:
    try:
        submit(TaskSpec(script="true", resources=Resources(memory="16GB")))
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
            raise
        print("refused", *violations(error))

    job = submit(TaskSpec(name="from Python", script="echo hello; sleep 3"))
    print("job", job)
    for event in events(job):
        print(f"event {TaskState.Name(event.state).removeprefix('TASK_STATE_')}: {event.message}", flush=True)
    print("notebook", notebook_link())


if __name__ == "__main__":
    main()
