"""Searches PPO's learning rate and epochs with Optuna, and prunes trials that lag.

pip install optuna
python examples/optuna_search.py --env=CartPole-v1 --trials=20
"""

import argparse

import keras
import optuna

from rollgrad import batch_env, evaluation, policies, training, wrappers


def score(trial, env_id, iterations):
    def report(progress):
        if progress.metrics["mean_return"] is None:  # No episode ended in this segment.
            return
        trial.report(progress.metrics["mean_return"], progress.iteration)
        if trial.should_prune():
            raise optuna.TrialPruned

    keras.utils.set_random_seed(trial.number)
    with wrappers.Normalize(batch_env.make_batch_env(env_id, 16)) as env:
        policy = policies.make_policy(env, hidden_sizes=(64, 64))
        training.train(
            env,
            policy,
            algorithm="ppo",
            learning_rate=trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
            epochs=trial.suggest_int("epochs", 1, 10),
            iterations=iterations,
            seed=trial.number,
            callbacks=[report],
            show_progress=False,
        )
        return evaluation.evaluate_policy(policy, env, 20, seed=0).mean


def search(env_id, n_trials, iterations):
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2),
    )
    study.optimize(lambda trial: score(trial, env_id, iterations), n_trials)
    return study


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--iterations", type=int, default=10)
    arguments = parser.parse_args()
    study = search(arguments.env, arguments.trials, arguments.iterations)
    print(f"Best mean return {study.best_value:.1f}, with {study.best_params}.")
