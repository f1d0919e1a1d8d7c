"""Tests jobs and sweeps that run a command."""

import threading
from datetime import timedelta
from pathlib import Path

import pytest

import marshalyard as my

REPORT_LOSS = (
    """for step in 1 2; do echo "YARD_REPORT {\\"step\\": $step, \\"metrics\\": {\\"loss\\": $X$step}}"; done"""
)


def test_text_beside_a_report_is_shown(client):
    report = """YARD_REPORT {"step": 1, "metrics": {"a}": 1}}"""
    job = client.run(command=["printf", "%s\\n", f"before {report}after", report, "", "YARD_REPORT {not closed"])

    assert list(job.logs(follow=True)) == ["before after", ""]


def test_a_job_gives_its_lines_metrics_and_files_and_is_an_input_of_the_next(client):
    Path("greeting").write_text("grüß dich\n")
    script = f"cat greeting; {REPORT_LOSS}; mkdir out; printf end | tee out/last"
    job = client.run(
        name="first", script=script, code=Path("."), env={"X": 5}, cpu=0.5, max_run_time=timedelta(hours=1)
    )

    assert list(job.logs(follow=True)) == ["grüß dich", "end"]
    assert job.wait() == "SUCCEEDED"
    assert job.metrics("loss") == [(1, 51), (2, 52)]
    assert (job.files("out"), job.read_file("out/last")) == ([("last", 3, False)], b"end")
    assert client.job("first") == client.job(job.id[:8]) == job
    assert list(job.rerun(env={"X": 7}).logs(follow=True, reports=True))[1].endswith('{"loss": 71}}')

    reader = client.run(script='cat "$YARD_INPUT_DATA/code/out/last"', inputs={"data": job})
    assert list(reader.logs(follow=True)) == ["end"]


def test_a_failed_job_raises_with_its_last_lines_and_a_wait_can_time_out(client):
    with pytest.raises(my.JobFailed, match="no more cheese") as failure:
        client.run(script="echo no more cheese; exit 3").wait()
    assert (failure.value.reason, failure.value.exit_code) == ("NONZERO_EXIT", 3)

    job = client.run(command=["sleep", 300])
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.3)
    job.kill()
    assert job.wait(check=False) == "KILLED"


def test_errors_are_typed_and_name_the_field(client, server):
    for fields, field in [
        ({"memory": "16GB"}, "resources.memory"),
        ({"gpus": "many"}, "resources"),
        ({"pytorch": {"node": 2}}, "pytorch.node"),
        ({"env": {"A": [1]}}, "env.A"),
        ({"after": "first"}, "after"),
        ({"matrix": {"A": [1]}}, "matrix"),
    ]:
        with pytest.raises(my.InvalidArgument) as error:
            client.run(script="true", **fields)
        assert error.value.field == field

    with pytest.raises(my.NotFound):
        client.job("nothing")
    with pytest.raises(my.UploadFailed, match="missing"):
        client.run(script="true", code="missing")
    with pytest.raises(my.Unauthenticated):
        my.Client(token="wrong")
    assert client.run(script="true", request_id="once") == client.run(script="true", request_id="once")
    with pytest.raises(my.AlreadyExists):
        client.run(script="false", request_id="once")

    server.crash()
    with pytest.raises(my.Unavailable, match=server.address):
        my.Client()
    server.start()


def test_a_sweep_ranks_its_trials_with_the_reruns_of_those_that_failed(client):
    script = f'[ "$X" != 1 ] || [ "$FIXED" ]; {REPORT_LOSS}'
    sweep = client.run_sweep(name="grid", script=script, matrix={"X": range(1, 4)}, search={"metric": "loss"})
    with pytest.raises(my.JobFailed):
        sweep.wait()
    assert (sweep.best().parameters, sweep.best(maximize=True).value) == ({"X": "2"}, 32)

    sweep.rerun(only_failed=True, env={"FIXED": True}).wait()
    assert client.sweep(sweep.id).best().parameters == {"X": "1"}


def test_a_crash_of_the_server_loses_and_repeats_nothing(client, server):
    lines = client.run(script="for line in $(seq 40); do echo $line; sleep 0.05; done").logs(follow=True)
    assert next(lines) == "1"
    server.crash()
    restart = threading.Timer(1, server.start)
    restart.start()

    Path("file").write_text("submitted while the server was down")
    late = client.run(command=["cat", "file"], code=".")
    assert list(lines) == [str(number) for number in range(2, 41)]
    assert list(late.logs(follow=True)) == ["submitted while the server was down"]
    restart.join()
    assert len(server.yard("list", "-q").split()) == 2
