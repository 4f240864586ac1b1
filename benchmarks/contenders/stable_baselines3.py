"""Stable-Baselines3, with its default vector environment. SBX shares its interface."""

import time
from collections.abc import Callable
from typing import Any

import stable_baselines3
import torch
from contenders import workloads as w
from contenders.timing import Counts, Prepared
from stable_baselines3.common.env_util import make_vec_env

NOTES = {"ppo": "also clips gradients"}


def make_model(library: Any, relu: Any, work: w.Workload) -> Any:
    size = work.num_envs * work.rollout // work.minibatches
    settings = {
        "ppo": {
            "n_steps": work.rollout,
            "batch_size": size,
            "n_epochs": work.epochs,
            "gae_lambda": w.GAE_LAMBDA,
            "ent_coef": w.ENTROPY_WEIGHT,
        },
        "sac": {
            "buffer_size": work.buffer_size,
            "batch_size": work.batch_size,
            "learning_starts": work.warm_up,
            "tau": w.TAU,
        },
    }
    env = make_vec_env(work.env.removeprefix("gymnasium/"), work.num_envs, seed=0)
    return getattr(library, work.algorithm.upper())(
        "MlpPolicy",
        env,
        gamma=w.GAMMA,
        learning_rate=w.LEARNING_RATE,
        policy_kwargs={"net_arch": list(work.hidden), "activation_fn": relu},
        **settings[work.algorithm],
    )


def timed(model: Any, steps: int, count: Callable[[Any], Counts]) -> tuple[float, Counts]:
    began = time.perf_counter()
    model.learn(steps)
    return time.perf_counter() - began, count(model)


def _counts(model: Any) -> Counts:
    owners = (
        [model.policy] if isinstance(model, stable_baselines3.PPO) else [model.actor, model.critic]
    )
    optimizers = [x.optimizer for x in owners] + [getattr(model, "ent_coef_optimizer", None)]
    states = [state for x in optimizers if x for state in x.state.values()]
    return Counts(sum(x["exp_avg"].numel() for x in states), int(states[0]["step"]))


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    return Prepared(
        0.0, lambda: timed(make_model(stable_baselines3, torch.nn.ReLU, work), steps, _counts)
    )
