"""The exceptions of this package, and their conversion from gRPC statuses."""

import grpc
from google.rpc import error_details_pb2, status_pb2


class Error(Exception):
    """The base of all exceptions of this package."""


class InvalidArgument(Error):
    """A field of a spec or of a request is wrong. `field` is its path, such as `resources.memory`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}" if self.field else self.problem


class Refused(Error):
    """The request is well formed, but the state of the task or of the cluster does not allow it."""


class NotFound(Error):
    """The task, the sweep or the file does not exist, or the caller may not see it."""


class AlreadyExists(Error):
    """The request id was used before with another spec."""


class PermissionDenied(Error):
    """The caller may not do this."""


class Unauthenticated(Error):
    """The credentials are missing or no longer valid. Run `yard login`."""


class ResourceExhausted(Error):
    """The caller or the server has reached a limit."""


class Unavailable(Error):
    """The server could not be reached within the client's `retry_timeout`."""


class UploadFailed(Error):
    """The code folder could not be uploaded."""


class JobFailed(Error):
    """A job, or a job of a sweep, has ended without success. `reason` is a name such as `OUT_OF_MEMORY`."""

    def __init__(self, message: str, job_id: str, reason: str, exit_code: int | None) -> None:
        super().__init__(message, job_id, reason, exit_code)
        self.job_id = job_id
        self.reason = reason
        self.exit_code = exit_code

    def __str__(self) -> str:
        return str(self.args[0])


class PythonMismatch(Error):
    """A job's Python has another version than the Python that sent the job its function."""


class RemoteTraceback(Error):
    """The traceback of an exception that a function raised in a job. It is that exception's `__cause__`."""


_ERRORS_BY_CODE: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExists,
    grpc.StatusCode.FAILED_PRECONDITION: Refused,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.OUT_OF_RANGE: Refused,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDenied,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhausted,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
}
# A connection that breaks in the middle of a call can show as any of these codes.
_CONNECTION_CODES = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
}


def _status_of(error: grpc.RpcError) -> status_pb2.Status:
    """Returns the status with its details, which is empty if the server sent none."""
    trailers = dict(error.trailing_metadata() or ())  # type: ignore[arg-type, var-annotated]
    return status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))


def is_retryable(error: grpc.RpcError) -> bool:
    """Returns whether the same call may succeed later."""
    asks_for_retry = any(detail.Is(error_details_pb2.RetryInfo.DESCRIPTOR) for detail in _status_of(error).details)
    return asks_for_retry or error.code() in _CONNECTION_CODES


def from_rpc_error(error: grpc.RpcError, address: str) -> Error:
    """Converts the failure of a call to the server at `address`."""
    message = error.details() or error.code().name
    if error.code() in _CONNECTION_CODES:
        return Unavailable(f"the server at {address} does not answer: {message}")
    if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
        return _ERRORS_BY_CODE.get(error.code(), Error)(message)

    bad_request = error_details_pb2.BadRequest()
    for detail in _status_of(error).details:
        if detail.Unpack(bad_request) and bad_request.field_violations:
            violation = bad_request.field_violations[0]
            field = violation.field.removeprefix("spec.").removeprefix("specs[0].")
            return InvalidArgument(field, violation.description)
    return InvalidArgument("", message)
