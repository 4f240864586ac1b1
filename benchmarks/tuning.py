"""Tune a poor DQN on CartPole, and time the same trials under Optuna and Stable-Baselines3.

    python benchmarks/tuning.py [--trials 16] [--seeds 2]

It needs the tune extra, and installs the peer as peers.py does. The peer gets a process for each
core. Its time covers only the trials, while jaxrl's also covers compiling. `--solve` runs a
whole study of the default size instead.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import optuna
import peers

STEPS, EPISODES = 30_000, 16
POOR = {"learning_rate": 1e-5, "gamma": 0.5, "target_period": 5_000, "epsilon_end": 0.5}


def peer_run(setting, seed):
    sys.path.insert(0, str(peers.packages("stable_baselines3")))
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    model = DQN(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed),
        lambda left: setting["learning_rate"] * left,
        buffer_size=100_000,
        learning_starts=1_000,
        batch_size=64,
        gamma=setting["gamma"],
        n_steps=5,
        train_freq=1,
        target_update_interval=8 * setting["target_period"],
        exploration_fraction=setting["epsilon_steps"] / STEPS,
        exploration_final_eps=setting["epsilon_end"],
        seed=seed,
    ).learn(STEPS)
    return evaluate_policy(model, make_vec_env("CartPole-v1", EPISODES), EPISODES)[0]


def main():
    import jaxrl
    from jaxrl.runtime.placement import cores

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--solve", action="store_true")
    flags, began = parser.parse_args(), time.perf_counter()
    if flags.solve:
        poor = jaxrl.preset("dqn", "CartPole-v1", **POOR)
        tuning = jaxrl.tune("CartPole-v1", poor, progress=False)
        print(tuning.summary(), f"the poor config: {tuning.finalists['score'][0]:.4g}", sep="\n")
        return print(f"{time.perf_counter() - began:.1f} s in all")
    config = jaxrl.dqn.Config(**POOR, n_step=5, target="max")
    options = {"steps": STEPS, "eval_episodes": EPISODES, "progress": False}
    ends = []
    tuning = jaxrl.tune(
        "CartPole-v1", config, None, flags.trials, flags.seeds, **options,
        callback=lambda now: now.part.startswith("trials") and ends.append(time.perf_counter()),
    )  # fmt: skip
    whole, search = time.perf_counter() - began, ends[-1] - began
    print(tuning.summary(), f"the poor config: {tuning.finalists['score'][0]:.4g}", sep="\n")
    print(f"jaxrl: {search:.1f} s for the trials, and {whole:.1f} s in all", flush=True)

    if error := peers.install("stable_baselines3"):
        sys.exit(error)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    began, study = time.perf_counter(), optuna.create_study(direction="maximize")
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        settings = tuning.trials.to_dict("records")
        runs = [[pool.submit(peer_run, x, seed) for seed in range(flags.seeds)] for x in settings]
        for own in runs:
            study.tell(study.ask(), sum(run.result() for run in own) / flags.seeds)
    theirs = time.perf_counter() - began
    print(f"Stable-Baselines3: {theirs:.1f} s, {theirs / search:.1f}x; best {study.best_value:.4g}")


if __name__ == "__main__":
    main()
