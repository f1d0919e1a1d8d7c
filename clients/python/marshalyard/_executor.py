"""Runs Python functions as jobs, behind the interface of `concurrent.futures`."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import grpc

from ._calls import CALL_VARIABLE, Arguments, add_calls_to_spec
from ._client import Client, submit_job, submit_sweep
from ._errors import InvalidArgument
from ._job import FINAL_STATES, Job
from ._spec import parse_spec
from .v1.event_pb2 import Event
from .v1.spec_pb2 import TaskSpec
from .v1.task_pb2 import TASK_STATE_RUNNING
from .v1.task_service_pb2 import WatchEventsRequest, WatchEventsResponse

Value = TypeVar("Value")
Parameters = ParamSpec("Parameters")

# How many results are downloaded at once.
_RESULT_THREADS = 4


class JobFuture(concurrent.futures.Future[Value]):
    """The future of one call. `cancel` kills the job unless it has started to run, and `job.kill` always does."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self._has_left_queue = False

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if is_cancelled:
            self.job.kill()
        return is_cancelled

    def _mark_running(self) -> None:
        """Marks the future as running, unless it is cancelled. `Future` allows this only once."""
        if not self._has_left_queue:
            self._has_left_queue = True
            self.set_running_or_notify_cancel()

    def _fetch_result(self) -> None:
        try:
            value = self.job.result()
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(value)


class Executor(concurrent.futures.Executor):
    """Runs each call as a job. The keywords are the fields of the jobs' spec, as for `Client.run`.

    `python` is the program that runs the function in the job. Its version must match this Python's, such as 3.12.
    """

    def __init__(self, client: Client | None = None, *, python: str = "python3", **spec: object) -> None:
        if "max_workers" in spec:
            raise InvalidArgument("max_workers", "use max_parallel, which limits how many jobs of a `map` run at once")
        self._spec = parse_spec(spec)
        self._python = python
        self._connection = (client or Client())._connection
        self._result_threads = concurrent.futures.ThreadPoolExecutor(_RESULT_THREADS)

        # A submit holds this lock until its futures are in `_unfinished`, so that no event of a job is missed.
        self._lock = threading.Lock()
        self._unfinished: dict[str, JobFuture[Any]] = {}
        self._is_shut_down = False
        self._event_stream: grpc.RpcContext | None = None

        request = WatchEventsRequest(skip_history=True)
        events = self._connection.follow_stream(
            "TaskService/WatchEvents", request, WatchEventsResponse, on_open=self._register_event_stream
        )
        # The first message has only the cursor from which the stream goes on.
        next(events)
        self._watcher = threading.Thread(target=self._watch, args=[events], daemon=True)
        self._watcher.start()

    def _is_done(self) -> bool:
        return self._is_shut_down and not self._unfinished

    def _register_event_stream(self, stream: grpc.RpcContext) -> bool:
        with self._lock:
            self._event_stream = stream
            return not self._is_done()

    def _watch(self, messages: Iterator[WatchEventsResponse]) -> None:
        """Completes the futures as their jobs end, until the executor is shut down and has none left."""
        try:
            for message in messages:
                self._handle_event(message.event)
                if self._is_done():
                    break
        except Exception as error:
            with self._lock:
                self._is_shut_down = True
                abandoned = list(self._unfinished.values())
                self._unfinished.clear()
            for future in abandoned:
                future._mark_running()
                if not future.cancelled():
                    future.set_exception(error)
        self._result_threads.shutdown()

    def _handle_event(self, event: Event) -> None:
        has_ended = event.state in FINAL_STATES
        with self._lock:
            future = self._unfinished.pop(event.task_id, None) if has_ended else self._unfinished.get(event.task_id)
        if future is not None and (has_ended or event.state == TASK_STATE_RUNNING):
            future._mark_running()
            if has_ended and not future.cancelled():
                self._result_threads.submit(future._fetch_result)

    def _submit_calls(
        self, function: Callable[..., Value], calls: Sequence[Arguments], *, as_sweep: bool
    ) -> list[JobFuture[Value]]:
        spec = TaskSpec()
        spec.CopyFrom(self._spec)
        add_calls_to_spec(self._connection, spec, self._python, function, calls)
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("the executor is shut down")
            if as_sweep:
                spec.matrix[CALL_VARIABLE].extend([str(number) for number in range(len(calls))])
                trials = submit_sweep(self._connection, spec).trials()
                jobs = [trial.job for trial in sorted(trials, key=lambda trial: int(trial.parameters[CALL_VARIABLE]))]
            else:
                spec.ClearField("max_parallel")
                jobs = [submit_job(self._connection, spec)]
            futures = [JobFuture[Value](job) for job in jobs]
            self._unfinished.update((future.job.id, future) for future in futures)
        return futures

    def submit(
        self, function: Callable[Parameters, Value], /, *arguments: Parameters.args, **keywords: Parameters.kwargs
    ) -> JobFuture[Value]:
        """Submits one job that calls `function`."""
        return self._submit_calls(function, [(arguments, keywords)], as_sweep=False)[0]

    def submit_many(self, function: Callable[..., Value], *iterables: Iterable[Any]) -> list[JobFuture[Value]]:
        """Submits one sweep as `map` does, and returns the futures, so that one failure need not end the others."""
        calls: list[Arguments] = [(arguments, {}) for arguments in zip(*iterables, strict=False)]
        return self._submit_calls(function, calls, as_sweep=True) if calls else []

    def map(
        self,
        fn: Callable[..., Value],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Value]:
        """Submits one sweep with a job for each set of arguments, and yields the values in order.

        At an exception or a timeout, the jobs that have not started are killed.
        """
        if chunksize != 1 or buffersize is not None:
            raise InvalidArgument("chunksize" if chunksize != 1 else "buffersize", "use max_parallel instead")
        deadline = None if timeout is None else time.monotonic() + timeout
        futures = self.submit_many(fn, *iterables)

        def yield_values() -> Iterator[Value]:
            try:
                for future in futures:
                    yield future.result(None if deadline is None else deadline - time.monotonic())
            finally:
                for future in reversed(futures):
                    future.cancel()

        return yield_values()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accepts no more calls. Without `wait`, the jobs keep running even after this process has ended."""
        with self._lock:
            self._is_shut_down = True
            unfinished = list(self._unfinished.values())
            if not unfinished and self._event_stream is not None:
                self._event_stream.cancel()
        if cancel_futures:
            for future in reversed(unfinished):
                future.cancel()
        if wait:
            self._watcher.join()
