"""Runs the search of `project/search.yaml` from Python, and has the server killed in the middle of it."""

import os
import time

import marshalyard as my

client = my.Client()
sweep = client.run_sweep(
    name="tune-from-python",
    image=os.environ["IMAGE"],
    code=".",
    command=["python", "train.py"],
    inputs={"data": client.job("prepare")},
    checkpoint_dir="checkpoints",
    max_parallel=4,
    search={
        "trials": 16,
        "seed": 1,
        "parameters": {"LR": {"log_uniform": [1e-3, 2e-1]}, "HIDDEN": {"choice": [4, 8, 16, 32, 64]}},
        "metric": "val_loss",
        "early_stopping": {"min_step": 50, "reduction_factor": 3},
    },
)
while sweep.get().stopped_early < 2:
    time.sleep(0.2)
print("crash the server")
sweep.wait()

trials = sweep.trials()
assert len(trials) == 16 and all(len(trial.job.get().attempts) == 1 for trial in trials)
earlier_parameters = [trial.parameters for trial in client.sweep("tune").trials()]
assert all(trial.parameters in earlier_parameters for trial in trials)
print(f"{sweep.get().stopped_early} trials were stopped early. The best is {sweep.best()}")

with my.Executor(client, image=os.environ["IMAGE"]) as pool:
    futures = pool.submit_many(pow, range(20), [2] * 20)
start = time.monotonic()
assert [client.job(future.job.id).result() for future in futures] == [number**2 for number in range(20)]
print(f"Collecting 20 results, one after another, took {time.monotonic() - start:.2f} s.")
