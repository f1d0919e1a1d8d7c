"""Tests jobs that run a Python function."""

import concurrent.futures
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import pytest

import marshalyard as my

# The jobs cannot import this file, just as they cannot import a researcher's main script.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def divide(dividend, divisor):
    print("dividing", end="")
    my.report(1, quotient=dividend / divisor)
    return dividend / divisor


def test_map_is_one_sweep_whose_values_come_back_in_order_across_a_crash(server):
    with my.Executor(max_parallel=3) as pool:
        values = pool.map(divide, range(12), [2] * 12)
        assert next(values) == 0
        server.crash()
        server.start()
        assert list(values) == [number / 2 for number in range(1, 12)]
        assert list(pool.map(divide, [], [])) == []

    assert len(server.yard("list", "--sweeps", "-q").split()) == 1
    best = my.Client().sweep("divide").best("quotient", maximize=True)
    assert (best.job.result(), server.yard("logs", best.job.id)) == (5.5, "dividing")


def test_a_function_can_use_the_uploaded_code_and_return_much(client):
    Path("model.py").write_text("SIZE = 3_000_000")
    with my.Executor(client, code=".") as pool:
        assert pool.submit(lambda byte: byte * __import__("model").SIZE, byte=b"\xff").result() == b"\xff" * 3_000_000


def test_each_kind_of_failure_becomes_an_exception(client, monkeypatch):
    def raise_unpicklable():
        raise ValueError(threading.Lock())

    with my.Executor(client) as pool:
        futures = [pool.submit(divide, 1, 0), pool.submit(raise_unpicklable), pool.submit(os._exit, 9)]
        with pytest.raises(my.RemoteTraceback, match="SystemExit: 0"):
            pool.submit(sys.exit, 0).result()
        monkeypatch.setattr("marshalyard._calls.PYTHON_VERSION", "3.1")
        futures.append(pool.submit(divide, 1, 1))
    raised, unpicklable, crashed, mismatch = (future.exception(timeout=0) for future in futures)

    assert isinstance(raised, ZeroDivisionError) and "in divide" in str(raised.__cause__)
    assert isinstance(unpicklable, my.RemoteTraceback) and "ValueError" in str(unpicklable)
    assert isinstance(crashed, my.JobFailed) and crashed.exit_code == 9
    assert isinstance(mismatch, my.PythonMismatch) and "from Python 3.1, but the job has Python 3." in str(mismatch)
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(divide, 1, 1)


def test_cancel_kills_only_a_job_that_has_not_started(client):
    with my.Executor(client, max_parallel=1) as pool:
        running, queued = pool.submit_many(time.sleep, [300, 300])
        while not running.running():
            time.sleep(0.05)
        assert (running.cancel(), queued.cancel()) == (False, True)
        running.job.kill()
        concurrent.futures.wait([running, queued])
    assert (running.exception().reason, queued.job.state()) == ("KILLED", "KILLED")


def test_the_result_of_another_users_job_is_never_unpickled(client, server):
    with my.Executor(client) as pool:
        job = pool.submit(divide, 1, 1).job
    server.yard("user", "create", "ana")
    server.yard("acl", "grant", "collaborator", "--user", "ana", "--vc", "default")
    ana = my.Client(token=server.yard("token", "create", "--user", "ana"))
    with pytest.raises(my.PermissionDenied, match="not yours"):
        ana.job(job.id).result()


def test_the_optuna_example_finds_a_job_whose_loss_fell(client):
    example = Path(__file__).parent.parent / "examples/optuna_search.py"
    output = subprocess.run([sys.executable, example], check=True, stdout=subprocess.PIPE, text=True).stdout
    losses = client.job(output.split()[-1]).metrics("loss")
    assert len(losses) == 20 and losses[-1].value < losses[0].value
