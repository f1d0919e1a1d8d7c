"""Runs functions in pods of the image that IMAGE names. The Rust test `python_package` starts this script."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import marshalyard as my


def run_lightning_example():
    runpy.run_path("lightning_job.py", run_name="__main__")


shutil.copytree(Path(sys.prefix, "lightning"), "code", ignore=shutil.ignore_patterns("__pycache__", "bin"))
shutil.copy(Path(__file__).parent.parent / "examples/lightning_job.py", "code")

with my.Executor(image=os.environ["IMAGE"]) as pool:
    uid, failure = pool.submit_many(lambda divisor: os.getuid() // divisor, [1, 0])
    print("crash the server")
    assert uid.result() == 1000
    assert isinstance(failure.exception(), ZeroDivisionError)

with my.Executor(image=os.environ["IMAGE"], code="code", checkpoint_dir="checkpoints") as pool:
    training = pool.submit(run_lightning_example)
    training.result()
continuation = training.job.rerun(continues=True, env={"EPOCHS": 7})
continuation.wait()

losses = continuation.metrics("loss")
assert [point.step for point in losses] == [4, 8, 12, 16, 20, 24, 28], losses
assert losses[-1].value < losses[0].value / 100, losses
assert any("Restored all states" in line for line in continuation.logs())
