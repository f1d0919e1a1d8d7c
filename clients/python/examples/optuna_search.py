"""Lets Optuna choose the parameters, and runs four trials at a time on the cluster."""

import os

import optuna

import marshalyard as my


def train(rate: float) -> float:
    """Runs in a job. It minimizes x squared by gradient descent, and returns the final loss."""
    x = 10.0
    for step in range(1, 21):
        x -= rate * 2 * x
        my.report(step, loss=x * x)
    return x * x


def main() -> None:
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1, constant_liar=True))
    with my.Executor(image=os.environ.get("IMAGE")) as pool:

        def objective(trial: optuna.Trial) -> float:
            future = pool.submit(train, trial.suggest_float("rate", 1e-3, 0.5, log=True))
            trial.set_user_attr("job", future.job.id)
            return future.result()

        study.optimize(objective, n_trials=8, n_jobs=4)
    print(f"The best rate is {study.best_params['rate']}, from job {study.best_trial.user_attrs['job']}")


if __name__ == "__main__":
    main()
