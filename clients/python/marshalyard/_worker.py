"""Runs one call of an `Executor` inside a job, and prints the outcome to the job's log.

This file runs as a script in the job's image, which has only Python. It must be valid for any Python 3 that an image
may have, so that it can report a mismatch of versions. `_calls.py` writes the files beside it, and reads the outcome.
"""

import base64
import json
import os
import pickle
import sys
import traceback
import zipfile

MAX_RESULT_BYTES = 64 << 20
# A line of this many characters is written to a pipe at once, so no other process's output can land inside it.
PART_CHARS = 3800


def print_outcome(output: int, outcome: "dict[str, str]") -> None:
    """Writes `outcome` to the file descriptor `output`, as numbered lines."""
    text = base64.b64encode(json.dumps(outcome).encode()).decode()
    parts = [text[start : start + PART_CHARS] for start in range(0, len(text), PART_CHARS)]
    if not sys.stdout.closed:
        sys.stdout.flush()
    for number, part in enumerate(parts):
        line = json.dumps({"part": number, "parts": len(parts), "data": part})
        os.write(output, ("YARD_RESULT " + line + "\n").encode())


def pickle_as_text(value: object) -> str:
    import cloudpickle

    data = cloudpickle.dumps(value)
    if len(data) > MAX_RESULT_BYTES:
        raise ValueError("the result is larger than the limit of 64 MiB; save it in $YARD_JOB_DIR instead")
    return base64.b64encode(data).decode()


def run_call(calls: zipfile.ZipFile) -> "dict[str, str]":
    try:
        function = pickle.loads(calls.read("function"))
        arguments, keywords = pickle.loads(calls.read(os.environ.get("YARD_PYTHON_CALL", "0")))
        return {"value": pickle_as_text(function(*arguments, **keywords))}
    except SystemExit:
        # The caller gets only the traceback, because this exception would end the caller's own process.
        return {"traceback": traceback.format_exc()}
    except Exception as error:
        traceback.print_exc()
        outcome = {"traceback": traceback.format_exc()}
        try:
            outcome["exception"] = pickle_as_text(error)
        except Exception:
            print("The exception cannot be pickled, so the caller gets only its traceback.", file=sys.stderr)
        return outcome


def main() -> None:
    # The function may close or redirect its standard output.
    output = os.dup(1)
    folder = os.path.dirname(os.path.abspath(__file__))
    calls = zipfile.ZipFile(os.path.join(folder, "calls.zip"))
    caller_version = calls.read("python").decode()
    own_version = ".".join(str(number) for number in sys.version_info[:2])
    if own_version != caller_version:
        problem = "the function was sent from Python " + caller_version + ", but the job has Python " + own_version
        print(problem, file=sys.stderr)
        outcome = {"mismatch": problem}
    else:
        # The caller's cloudpickle must win over the image's. Our marshalyard has only `report`, so it comes last.
        sys.path[:0] = [os.path.join(folder, "override_packages"), os.path.dirname(folder)]
        sys.path.append(os.path.join(folder, "fallback_packages"))
        outcome = run_call(calls)
    print_outcome(output, outcome)
    sys.exit(0 if "value" in outcome else 1)


if __name__ == "__main__":
    main()
