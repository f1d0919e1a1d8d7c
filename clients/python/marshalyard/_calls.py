"""Sends calls of a Python function to jobs, and reads their outcomes.

The function and its arguments travel with the job's code, in the folder `.yard-python`. The outcome comes back in the
job's log, which the server stores anyway. So the caller needs no shared file system, and no pod is started to read it.
"""

import base64
import json
import pickle
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from ._connection import Connection
from ._errors import InvalidArgument, PythonMismatch, RemoteTraceback
from ._spec import upload_code
from .v1.spec_pb2 import TaskSpec

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# The variable that tells each job of a sweep which of the calls it makes.
CALL_VARIABLE = "YARD_PYTHON_CALL"
RESULT_LINE = re.compile(r'YARD_RESULT (\{"part".*\})')
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

_FOLDER_NAME = ".yard-python"
# With -c the script's own folder stays off the module search path.
_START_WORKER = (
    f"import os, runpy; runpy.run_path(os.environ['YARD_CODE_DIR'] + '/{_FOLDER_NAME}/worker.py', run_name='__main__')"
)


def _write_call_files(folder: Path, function: Callable[..., object], calls: Sequence[Arguments]) -> None:
    package = Path(__file__).parent
    (folder / "fallback_packages/marshalyard").mkdir(parents=True)
    shutil.copy(package / "_worker.py", folder / "worker.py")
    shutil.copy(package / "_report.py", folder / "fallback_packages/marshalyard/_report.py")
    (folder / "fallback_packages/marshalyard/__init__.py").write_text("from ._report import report\n")
    compiled_files = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(cloudpickle.__file__).parent, folder / "override_packages/cloudpickle", ignore=compiled_files)

    # A bare `ZipInfo` has a fixed time, so that the same calls give the same upload.
    with zipfile.ZipFile(folder / "calls.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo("python"), PYTHON_VERSION)
        archive.writestr(zipfile.ZipInfo("function"), cloudpickle.dumps(function))
        for number, arguments in enumerate(calls):
            archive.writestr(zipfile.ZipInfo(str(number)), cloudpickle.dumps(arguments))


def add_calls_to_spec(
    connection: Connection, spec: TaskSpec, python: str, function: Callable[..., object], calls: Sequence[Arguments]
) -> None:
    """Uploads the calls with the spec's code, and makes the spec run one of them with the program `python`."""
    for field in ["command", "script", "matrix", "parameter_sets", "search"]:
        if any(descriptor.name == field for descriptor, _ in spec.ListFields()):
            raise InvalidArgument(field, "an Executor runs a function for each argument; leave this field out")

    with tempfile.TemporaryDirectory() as parent:
        _write_call_files(Path(parent, _FOLDER_NAME), function, calls)
        upload_code(connection, spec, [parent])
    spec.command.extend([python, "-c", _START_WORKER])
    if not spec.name:
        spec.name = getattr(function, "__name__", "function").strip("<>")


def find_outcome(log_lines: Iterable[str]) -> dict[str, str] | None:
    """Returns what the worker printed in one replica's log, or `None` unless the log has all of it."""
    parts = {}
    count = None
    for line in log_lines:
        if match := RESULT_LINE.search(line):
            fields = json.loads(match[1])
            parts[fields["part"]] = fields["data"]
            count = fields["parts"]
    if count != len(parts):
        return None
    outcome: dict[str, str] = json.loads(base64.b64decode("".join(parts.values())))
    return outcome


def value_or_raise(outcome: dict[str, str], job_id: str) -> Any:
    """Returns the function's value, or raises the function's exception."""
    if "value" in outcome:
        return pickle.loads(base64.b64decode(outcome["value"]))
    if "mismatch" in outcome:
        raise PythonMismatch(f"{outcome['mismatch']}; use an image, or a `python`, of the same version")

    remote_traceback = RemoteTraceback(f"in job {job_id}:\n{outcome['traceback']}")
    try:
        exception = pickle.loads(base64.b64decode(outcome["exception"]))
    except Exception:
        # The exception could not be pickled there, or its class is not installed here.
        raise remote_traceback from None
    raise exception from remote_traceback
