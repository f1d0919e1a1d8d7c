"""Calls the server, and hides lost connections by repeating calls and resuming streams.

The `yard` program of this package finds the login and uploads code, so that both work exactly as on the command line.
"""

import importlib.metadata
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import grpc
from google.protobuf import json_format
from google.protobuf.message import Message

from ._errors import Error, UploadFailed, from_rpc_error, is_retryable
from .v1.identity_service_pb2 import WhoAmIRequest, WhoAmIResponse
from .v1.spec_pb2 import TaskSpec
from .v1.task_service_pb2 import StreamLogsRequest, StreamLogsResponse, WatchEventsRequest, WatchEventsResponse

Reply = TypeVar("Reply", bound=Message)
ResumableReply = TypeVar("ResumableReply", StreamLogsResponse, WatchEventsResponse)

_CALL_TIMEOUT_SECONDS = 120
_MAX_RETRY_DELAY_SECONDS = 2.0
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.use_local_subchannel_pool", 1),
]


def _find_yard() -> str:
    """Returns the path of the `yard` that was installed with this package."""
    files = importlib.metadata.files("marshalyard-sdk") or []
    return next(str(file.locate()) for file in files if file.name == "yard")


def _open_channel(credentials: dict[str, Any]) -> grpc.Channel:
    address: str = credentials["address"]
    url = urlsplit(address if "://" in address else f"http://{address}")
    if url.scheme != "https":
        return grpc.insecure_channel(url.netloc if url.port else f"{url.netloc}:80", _CHANNEL_OPTIONS)

    def read(key: str) -> bytes | None:
        return Path(credentials[key]).read_bytes() if key in credentials else None

    # One file may hold both the certificate and its key.
    tls = grpc.ssl_channel_credentials(read("ca_file"), read("key_file") or read("cert_file"), read("cert_file"))
    return grpc.secure_channel(url.netloc, tls, _CHANNEL_OPTIONS)


class _Outage:
    """One period in which calls fail, from the first failure until the next success."""

    def __init__(self, retry_timeout: float) -> None:
        self._give_up_at = time.monotonic() + retry_timeout
        self._delay = 0.05

    def wait_for_retry(self) -> bool:
        """Sleeps until the next try, and returns whether there should be one."""
        if time.monotonic() >= self._give_up_at:
            return False
        time.sleep(self._delay)
        self._delay = min(self._delay * 2, _MAX_RETRY_DELAY_SECONDS)
        return True


class Connection:
    """A connection to one server as one user. Several threads may use it at once."""

    def __init__(self, address: str | None, token: str | None, retry_timeout: float) -> None:
        overrides = {"YARD_ADDRESS": address, "YARD_TOKEN": token}
        self._yard_environment = {**os.environ, **{name: value for name, value in overrides.items() if value}}
        credentials = json.loads(self._run_yard(["credentials"], Error))
        self._address: str = credentials["address"]
        self._yard_environment["YARD_ADDRESS"] = self._address
        self._headers = (("authorization", f"Bearer {credentials['token']}"),) if credentials["token"] else ()
        self._channel = _open_channel(credentials)

        # The first call is repeated only briefly, because its failure may mean that the address is wrong.
        self._retry_timeout = min(retry_timeout, 1.0)
        self.user = self._ask_for_user()
        self._retry_timeout = retry_timeout

    def close(self) -> None:
        self._channel.close()

    def _ask_for_user(self) -> str:
        return self.call("IdentityService/WhoAmI", WhoAmIRequest(), WhoAmIResponse).user.name

    def _run_yard(self, arguments: Sequence[str], error_type: type[Error]) -> str:
        command = [_find_yard(), *arguments]
        finished = subprocess.run(command, env=self._yard_environment, capture_output=True, encoding="utf-8")
        if finished.returncode != 0:
            raise error_type(finished.stderr.strip().removeprefix("error: "))
        return finished.stdout

    def upload(self, folders: Sequence[str]) -> TaskSpec:
        """Uploads the files of `folders` as one archive, and returns a spec that has only `code` and `git`."""
        arguments = ["upload", "--output=json", "--", *folders]
        try:
            output = self._run_yard(arguments, UploadFailed)
        except UploadFailed:
            # The server may have been away. This call waits until the server is back.
            self._ask_for_user()
            output = self._run_yard(arguments, UploadFailed)
        return json_format.Parse(output, TaskSpec())

    def _wait_or_raise(self, error: grpc.RpcError, outage: _Outage) -> None:
        if not (is_retryable(error) and outage.wait_for_retry()):
            raise from_rpc_error(error, self._address) from None

    def call(self, method: str, request: Message, reply_type: type[Reply]) -> Reply:
        """Makes a call that is safe to repeat. `method` is written as in `JobService/GetJob`."""
        send = self._channel.unary_unary(
            f"/marshalyard.v1.{method}", type(request).SerializeToString, reply_type.FromString
        )
        outage = None
        while True:
            try:
                return send(request, metadata=self._headers, timeout=_CALL_TIMEOUT_SECONDS)
            except grpc.RpcError as error:
                outage = outage or _Outage(self._retry_timeout)
                self._wait_or_raise(error, outage)

    def _open_stream(self, method: str, request: Message, reply_type: type[Reply], timeout: float | None) -> Any:
        send = self._channel.unary_stream(
            f"/marshalyard.v1.{method}", type(request).SerializeToString, reply_type.FromString
        )
        return send(request, metadata=self._headers, timeout=timeout)

    def read_stream(self, method: str, request: Message, reply_type: type[Reply]) -> list[Reply]:
        """Returns all messages of a stream that has no cursors. After a failure, the stream starts again."""
        outage = None
        while True:
            try:
                return list(self._open_stream(method, request, reply_type, None))
            except grpc.RpcError as error:
                outage = outage or _Outage(self._retry_timeout)
                self._wait_or_raise(error, outage)

    def follow_stream(
        self,
        method: str,
        request: StreamLogsRequest | WatchEventsRequest,
        reply_type: type[ResumableReply],
        timeout: float | None = None,
        on_open: Callable[[grpc.RpcContext], bool] = lambda stream: True,
    ) -> Iterator[ResumableReply]:
        """Yields each message of a stream once, and resumes from the last cursor after a failure.

        Raises `TimeoutError` after `timeout` seconds. `on_open` gets each gRPC call, so that another thread can cancel
        that call, and returns whether the stream is still wanted.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        outage = None
        while True:
            time_left = None if deadline is None else deadline - time.monotonic()
            if time_left is not None and time_left <= 0:
                raise TimeoutError(f"timed out after {timeout} s")
            stream = self._open_stream(method, request, reply_type, time_left)
            try:
                if not on_open(stream):
                    return
                for message in stream:
                    outage = None
                    request.cursor = message.cursor
                    yield message
                return
            except grpc.RpcError as error:
                if deadline is not None and error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    continue
                outage = outage or _Outage(self._retry_timeout)
                self._wait_or_raise(error, outage)
            finally:
                stream.cancel()
