"""A job on the server, with its log, its metrics and its files."""

import codecs
import io
import re
import tarfile
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._calls import find_outcome, value_or_raise
from ._connection import Connection
from ._errors import Error, JobFailed, PermissionDenied, Refused
from ._spec import JobOrSweep, parse_spec, upload_code
from .v1 import job_service_pb2 as jobs
from .v1 import task_service_pb2 as tasks
from .v1.task_pb2 import TASK_STATE_FAILED, TASK_STATE_KILLED, TASK_STATE_SUCCEEDED, Reason, Task, TaskState

FINAL_STATES = {TASK_STATE_SUCCEEDED, TASK_STATE_FAILED, TASK_STATE_KILLED}

# These patterns match JSON that is nested one level deep. A report that is not closed reaches to the end of its line.
_STRING_OR_CHARACTER = r""""[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'|[^{}"']"""
_REPORT_OBJECT = rf"\{{(?:{_STRING_OR_CHARACTER}|\{{(?:{_STRING_OR_CHARACTER})*\}})*\}}"
_REPORT = re.compile(rf"YARD_(?:REPORT|RESULT)[ \t:]{{0,4}}(?:{_REPORT_OBJECT}|\{{.*)")
_FAILURE_TAIL_LINES = 10


def state_name(state: TaskState) -> str:
    return TaskState.Name(state).removeprefix("TASK_STATE_")


def reason_name(reason: Reason) -> str:
    return Reason.Name(reason).removeprefix("REASON_")


class Point(NamedTuple):
    """The value of a metric at one step."""

    step: int
    value: float


class File(NamedTuple):
    """An entry of a job's folder."""

    name: str
    size: int
    is_folder: bool


class _LineSplitter:
    """Splits one replica's output into lines. The output may be cut anywhere, even inside a character."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished: list[str] = []

    def feed(self, data: bytes) -> Iterator[str]:
        *line_ends, rest = self._decoder.decode(data).split("\n")
        for line_end in line_ends:
            yield "".join(self._unfinished) + line_end
            self._unfinished = []
        self._unfinished.append(rest)

    def finish(self) -> Iterator[str]:
        if line := "".join(self._unfinished) + self._decoder.decode(b"", final=True):
            yield line


class Job(JobOrSweep):
    """A job on the server. Get one from `Client.run` or `Client.job`. Every method asks the server anew."""

    def __init__(self, connection: Connection, id: str) -> None:
        self._connection = connection
        self.id = id

    def get(self) -> Task:
        """Returns all that the server knows about the job, as the API's message `Task`."""
        return self._connection.call("JobService/GetJob", jobs.GetJobRequest(id=self.id), jobs.GetJobResponse).job.task

    def state(self) -> str:
        """Returns the job's state, such as `QUEUED`, `RUNNING` or `SUCCEEDED`."""
        return state_name(self.get().state)

    def wait(self, timeout: float | None = None, *, check: bool = True) -> str:
        """Waits until the job has ended, and returns its state.

        With `check`, raises `JobFailed` unless the job has succeeded. Raises `TimeoutError` after `timeout` seconds.
        """
        task = self._wait_for_end(timeout)
        if check and task.state != TASK_STATE_SUCCEEDED:
            raise self._describe_failure(task)
        return state_name(task.state)

    def _wait_for_end(self, timeout: float | None) -> Task:
        task = self.get()
        if task.state in FINAL_STATES:
            return task
        # The stream of one task's events ends when the task does.
        request = tasks.WatchEventsRequest(task_id=self.id)
        for _ in self._connection.follow_stream("TaskService/WatchEvents", request, tasks.WatchEventsResponse, timeout):
            pass
        return self.get()

    def _describe_failure(self, task: Task) -> JobFailed:
        message = f"job {self.id} is {state_name(task.state)}: {task.message}"
        if task.attempts and (replica := task.attempts[-1].failed_replica):
            lines = self.logs(replica=replica, attempt=task.attempts[-1].number, tail=_FAILURE_TAIL_LINES)
            message += "".join(f"\n  {line}" for line in lines)
        exit_code = task.exit_code if task.HasField("exit_code") else None
        return JobFailed(message, self.id, reason_name(task.reason), exit_code)

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        replica: str = "",
        attempt: int = 0,
        reports: bool = False,
    ) -> Iterator[str]:
        """Yields the lines of the job's output, without their line ends.

        With `follow`, goes on until the job has ended. `tail` starts that many lines before the end. By default the
        lines are those of all replicas and attempts, and the reports of metrics are left out.
        """
        request = tasks.StreamLogsRequest(task_id=self.id, follow=follow, tail=tail, replica=replica, attempt=attempt)
        for line in self._read_lines(request):
            text = line if reports else _REPORT.sub("", line)
            if text == line or text.strip():
                yield text

    def _read_lines(self, request: tasks.StreamLogsRequest) -> Iterator[str]:
        splitters: dict[str, _LineSplitter] = defaultdict(_LineSplitter)
        attempt = 0
        for message in self._connection.follow_stream("TaskService/StreamLogs", request, tasks.StreamLogsResponse):
            if message.attempt > attempt:
                attempt = message.attempt
                yield from (line for splitter in splitters.values() for line in splitter.finish())
                splitters.clear()
            yield from splitters[message.replica].feed(message.data)
        yield from (line for splitter in splitters.values() for line in splitter.finish())

    def metrics(self, name: str) -> list[Point]:
        """Returns all points of the metric `name`, in the order of their steps."""
        request = jobs.ListMetricsRequest(id=self.id, names=[name])
        points = []
        while True:
            page = self._connection.call("JobService/ListMetrics", request, jobs.ListMetricsResponse)
            points += [Point(point.step, point.value) for series in page.series for point in series.points]
            if not page.next_page_token:
                return points
            request.page_token = page.next_page_token

    def files(self, path: str = ".") -> list[File]:
        """Lists a folder of the job, sorted by name. A relative path starts in the folder that the job starts in."""
        request = tasks.ListFilesRequest(task_id=self.id, path=path)
        messages = self._connection.read_stream("TaskService/ListFiles", request, tasks.ListFilesResponse)
        return sorted(File(entry.name, entry.size, entry.folder) for message in messages for entry in message.entries)

    def read_file(self, path: str) -> bytes:
        """Returns the contents of one of the job's files. For large files and for folders, use `yard cp`."""
        request = tasks.DownloadFilesRequest(task_id=self.id, path=path)
        messages = self._connection.read_stream("TaskService/DownloadFiles", request, tasks.DownloadFilesResponse)
        with tarfile.open(fileobj=io.BytesIO(b"".join(message.data for message in messages))) as archive:
            entry = archive.next()
            contents = archive.extractfile(entry) if entry is not None and entry.isfile() else None
            if contents is None:
                raise Refused(f"{path} is not a file")
            return contents.read()

    def result(self, timeout: float | None = None) -> Any:
        """Waits for a job that an `Executor` started, and returns its function's value or raises its exception."""
        task = self._wait_for_end(timeout)
        if task.owner != self._connection.user:
            raise PermissionDenied(f"job {self.id} is not yours, and unpickling its result could run its owner's code")

        outcome = None
        if task.attempts:
            attempt = task.attempts[-1]
            replica = attempt.failed_replica or attempt.replicas[0].name
            outcome = find_outcome(self.logs(replica=replica, attempt=attempt.number, reports=True))
        if outcome is not None:
            return value_or_raise(outcome, self.id)
        if task.state != TASK_STATE_SUCCEEDED:
            raise self._describe_failure(task)
        raise Error(f"the log of job {self.id} has no result: the job ran no function, or its log has expired")

    def rerun(self, *, continues: bool = False, request_id: str | None = None, **changes: object) -> "Job":
        """Runs the job again with `changes` to its spec. With `continues`, it goes on from this job's folder."""
        spec = parse_spec(changes)
        upload_code(self._connection, spec)
        request_id = request_id or str(uuid.uuid4())
        request = jobs.RerunJobRequest(id=self.id, spec=spec, continues=continues, request_id=request_id)
        reply = self._connection.call("JobService/RerunJob", request, jobs.RerunJobResponse)
        return Job(self._connection, reply.job.task.id)

    def kill(self) -> None:
        """Ends the job for good. It does nothing to a job that has ended."""
        self._connection.call("TaskService/KillTasks", tasks.KillTasksRequest(ids=[self.id]), tasks.KillTasksResponse)
