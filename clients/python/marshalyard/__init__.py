"""The Python client of Marshalyard, which runs jobs and functions on a shared GPU cluster."""

from ._client import Client
from ._errors import (
    AlreadyExists,
    Error,
    InvalidArgument,
    JobFailed,
    NotFound,
    PermissionDenied,
    PythonMismatch,
    Refused,
    RemoteTraceback,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    UploadFailed,
)
from ._executor import Executor, JobFuture
from ._job import File, Job, Point
from ._report import report
from ._sweep import Sweep, Trial

__all__ = [
    "AlreadyExists",
    "Client",
    "Error",
    "Executor",
    "File",
    "InvalidArgument",
    "Job",
    "JobFailed",
    "JobFuture",
    "NotFound",
    "PermissionDenied",
    "Point",
    "PythonMismatch",
    "Refused",
    "RemoteTraceback",
    "ResourceExhausted",
    "Sweep",
    "Trial",
    "Unauthenticated",
    "Unavailable",
    "UploadFailed",
    "report",
]
