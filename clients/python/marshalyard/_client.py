"""The entry point of this package."""

import uuid
from typing import TypeVar

from google.protobuf.message import Message

from ._connection import Connection
from ._errors import InvalidArgument
from ._job import Job
from ._spec import parse_spec, upload_code
from ._sweep import Sweep
from .v1 import job_service_pb2 as jobs
from .v1.spec_pb2 import TaskSpec

Reply = TypeVar("Reply", bound=Message)


def submit_job(connection: Connection, spec: TaskSpec, request_id: str | None = None) -> Job:
    request = jobs.SubmitJobRequest(spec=spec, request_id=request_id or str(uuid.uuid4()))
    return Job(connection, connection.call("JobService/SubmitJob", request, jobs.SubmitJobResponse).job.task.id)


def submit_sweep(connection: Connection, spec: TaskSpec, request_id: str | None = None) -> Sweep:
    request = jobs.SubmitJobsRequest(specs=[spec], request_id=request_id or str(uuid.uuid4()))
    return Sweep(connection, connection.call("JobService/SubmitJobs", request, jobs.SubmitJobsResponse).sweep_id)


class Client:
    """A client of one server. By default it has the same server and login as `yard`.

    While the server cannot be reached, each method keeps trying for `retry_timeout` seconds.
    """

    def __init__(self, address: str | None = None, token: str | None = None, *, retry_timeout: float = 600) -> None:
        self._connection = Connection(address, token, retry_timeout)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection. The jobs keep running."""
        self._connection.close()

    def run(self, *, request_id: str | None = None, **spec: object) -> Job:
        """Submits a job, and returns at once. The keywords are the fields of a spec file, or of its `resources`.

        A second call with the same `request_id` and spec returns the same job.
        """
        for field in ["matrix", "parameter_sets", "search"]:
            if spec.get(field):
                raise InvalidArgument(field, "makes several jobs; call run_sweep")
        message = parse_spec(spec)
        upload_code(self._connection, message)
        return submit_job(self._connection, message, request_id)

    def run_sweep(self, *, request_id: str | None = None, **spec: object) -> Sweep:
        """Works as `run` does, for a spec with a `matrix`, `parameter_sets` or a `search`."""
        message = parse_spec(spec)
        upload_code(self._connection, message)
        return submit_sweep(self._connection, message, request_id)

    def job(self, id: str) -> Job:
        """Finds a job by its id, a prefix of its id, or its name."""
        return Job(self._connection, Job(self._connection, id).get().id)

    def sweep(self, id: str) -> Sweep:
        """Finds a sweep by its id, a prefix of its id, or its name."""
        return Sweep(self._connection, Sweep(self._connection, id).get().id)

    def call(self, method: str, request: Message, reply_type: type[Reply]) -> Reply:
        """Calls any unary RPC, such as `TaskService/ListTasks`, with the messages of the package `marshalyard.v1`.

        The call is repeated if the connection breaks, so give a request id where the request has a field for one.
        """
        return self._connection.call(method, request, reply_type)
