"""A sweep on the server, which is a set of jobs that were submitted together."""

import math
import time
import uuid
from dataclasses import dataclass

from ._connection import Connection
from ._errors import Error
from ._job import Job, reason_name, state_name
from ._spec import JobOrSweep, parse_spec, upload_code
from .v1 import job_service_pb2 as jobs
from .v1 import sweep_pb2
from .v1.task_service_pb2 import KillTasksRequest, KillTasksResponse

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Trial:
    """One job of a sweep, as it was when it was listed."""

    job: Job
    parameters: dict[str, str]
    state: str
    """The job's state, such as `SUCCEEDED`. A trial that was stopped early is `KILLED`."""
    reason: str
    """Why the job waits or has ended, such as `STOPPED_EARLY`."""
    step: int | None
    """The last step at which the job reported the metric."""
    value: float | None
    """The metric's value at `step`."""


class Sweep(JobOrSweep):
    """A sweep on the server. Get one from `Client.run_sweep` or `Client.sweep`."""

    def __init__(self, connection: Connection, id: str) -> None:
        self._connection = connection
        self.id = id

    def get(self) -> sweep_pb2.Sweep:
        """Returns the API's message `Sweep`, which counts the jobs by how they have ended."""
        return self._connection.call(
            "JobService/GetSweep", jobs.GetSweepRequest(id=self.id), jobs.GetSweepResponse
        ).sweep

    def wait(self, timeout: float | None = None, *, check: bool = True) -> None:
        """Waits until all jobs have ended.

        With `check`, raises `JobFailed` for a job that has neither succeeded nor been stopped early. Raises
        `TimeoutError` after `timeout` seconds.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (sweep := self.get()).succeeded + sweep.failed + sweep.killed < sweep.count:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"timed out after {timeout} s")
            time.sleep(_POLL_SECONDS)

        if check and sweep.succeeded + sweep.stopped_early < sweep.count:
            for trial in self.trials():
                has_failed = trial.state in ("FAILED", "KILLED") and trial.reason != "STOPPED_EARLY"
                # The trials include the jobs of the sweep's reruns.
                if has_failed and trial.job.get().sweep_id == self.id:
                    trial.job.wait()

    def _list_trials(self, metric: str) -> tuple[list[Trial], jobs.ListTrialsResponse]:
        """Returns the trials, and the first page, which says what they are ranked by."""
        request = jobs.ListTrialsRequest(sweep_id=self.id, metric=metric)
        trials = []
        first_page = None
        while True:
            page = self._connection.call("JobService/ListTrials", request, jobs.ListTrialsResponse)
            first_page = first_page or page
            for trial in page.trials:
                has_reported = trial.HasField("last_point")
                trials.append(
                    Trial(
                        job=Job(self._connection, trial.id),
                        parameters=dict(trial.parameters),
                        state=state_name(trial.state),
                        reason=reason_name(trial.reason),
                        step=trial.last_point.step if has_reported else None,
                        value=trial.last_point.value if has_reported else None,
                    )
                )
            if not page.next_page_token:
                return trials, first_page
            request.page_token = page.next_page_token
            request.metric = page.metric

    def trials(self, metric: str = "") -> list[Trial]:
        """Returns the sweep's jobs, and the reruns of its failed jobs. The default `metric` is that of the search."""
        return self._list_trials(metric)[0]

    def best(self, metric: str = "", *, maximize: bool | None = None) -> Trial:
        """Returns the successful trial with the best last value. The defaults are those of the search."""
        trials, page = self._list_trials(metric)
        sign = -1 if (page.maximize if maximize is None else maximize) else 1
        ranked = [
            (sign * trial.value, trial)
            for trial in trials
            if trial.state == "SUCCEEDED" and trial.value is not None and not math.isnan(trial.value)
        ]
        if not ranked:
            raise Error(f"no job of sweep {self.id} has succeeded and reported {page.metric or 'a metric'}")
        return min(ranked, key=lambda pair: pair[0])[1]

    def rerun(self, *, only_failed: bool = False, request_id: str | None = None, **changes: object) -> "Sweep":
        """Runs the sweep's jobs, or only its failed jobs, again with `changes` to their specs."""
        spec = parse_spec(changes)
        upload_code(self._connection, spec)
        request_id = request_id or str(uuid.uuid4())
        request = jobs.RerunSweepRequest(id=self.id, spec=spec, only_failed=only_failed, request_id=request_id)
        reply = self._connection.call("JobService/RerunSweep", request, jobs.RerunSweepResponse)
        return Sweep(self._connection, reply.submitted.sweep_id)

    def kill(self) -> None:
        """Ends all jobs of the sweep for good."""
        self._connection.call("TaskService/KillTasks", KillTasksRequest(sweep_id=self.id), KillTasksResponse)
