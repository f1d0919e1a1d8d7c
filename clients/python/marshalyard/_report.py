"""Reports metrics from inside a job. An `Executor` sends this file along, so it uses only the standard library."""

import json
import os
import sys
from typing import SupportsFloat, SupportsIndex


def report(
    step: SupportsIndex, /, *, checkpoint: "str | os.PathLike[str] | None" = None, **metrics: SupportsFloat
) -> None:
    """Prints the line that reports `metrics` for `step`, and says that `checkpoint` is completely written.

    A value may be anything that `float` takes, such as a tensor with one element.
    """
    fields: dict[str, object] = {"step": step.__index__()}
    fields["metrics"] = {name: float(value) for name, value in metrics.items()}
    if checkpoint is not None:
        fields["checkpoint"] = os.fspath(checkpoint)
    # One write keeps the line whole while other threads print.
    sys.stdout.write(f"YARD_REPORT {json.dumps(fields)}\n")
    sys.stdout.flush()
