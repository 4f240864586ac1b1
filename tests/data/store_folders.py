"""Store small run folders with the installed jaxrl, so that later versions must open them.

    python tests/data/store_folders.py tests/data/VERSION

Beside each folder goes what its agents did on fixed observations.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
from gymnax.environments import environment

import jaxrl

NETWORK = {"network": jaxrl.MLP((4,), "tanh"), "num_envs": 2}
REPLAY = {**NETWORK, "batch_size": 4, "buffer_size": 32, "learning_starts": 8, "replay_ratio": 0.5}
NORMALIZED = {**NETWORK, "normalize_obs": True, "normalize_rewards": True}
EXPERIMENTS = {
    "dqn": ("CartPole-v1", jaxrl.dqn.Config(**REPLAY, prioritized=True, n_step=2, dueling=True)),
    "c51": ("CartPole-v1", jaxrl.dqn.Config(**REPLAY, head="c51", atoms=5, noisy=True)),
    "ppo": ("Pendulum-v1", jaxrl.ppo.Config(**NORMALIZED, rollout_length=8, decay_steps=400)),
    "sac": ("Pendulum-v1", jaxrl.sac.Config(**REPLAY)),
    "cem": ("CartPole-v1", jaxrl.cem.Config(**NETWORK, population=4)),
}


class Board(environment.Environment):
    """One step on a board of bytes that are 0 or 1, for a reward of 0.1."""

    def __init__(self, actions):
        self.actions = actions

    def action_space(self, params):
        return self.actions

    def observation_space(self, params):
        return gymnasium.spaces.Box(0, 1, (3, 3), np.uint8)

    def reset_env(self, key, params):
        return jax.random.bernoulli(key, 0.5, (3, 3)).astype("u1"), environment.EnvState(0)

    def step_env(self, key, state, action, params):
        return self.reset_env(key, params)[0], environment.EnvState(1), 0.1, True, {}


# What later versions read differently.
ODD_CONFIG = jaxrl.ppo.Config(**NORMALIZED, rollout_length=8)
ODD_ENVS = {
    name: (Board(actions), environment.EnvParams())
    for name, actions in {
        "lone-bound": gymnasium.spaces.Box(-0.01, np.inf, (1,)),
        "from-one": gymnasium.spaces.Discrete(3, start=1),
    }.items()
}


class HalfwayError(Exception):
    pass


def stop_halfway(progress):
    if progress.steps_done > progress.steps_total / 2:
        raise HalfwayError


def behaviour(result):
    """Each run's greedy actions, and its values if its algorithm has any."""
    setup = result.setup(0)
    obs = np.random.default_rng(0).uniform(-1, 1, (6, *setup.task.spec.obs.shape)).astype("f4")
    obs = np.uint8(obs > 0) if setup.task.spec.obs.dtype == np.uint8 else obs
    runs = []
    for run in range(len(result.runs)):
        state, policy = result.state(run), result.policy(run, greedy=True)
        seen = {"actions": jax.vmap(policy, (None, 0))(jax.random.key(0), obs)}
        if setup.algorithm.value:
            seen["values"] = setup.algorithm.value(state, obs, setup.config)
        if setup.algorithm.name == "sac":
            unit = np.zeros((len(obs), 1), "f4")
            critics = state.critics.online.params, state.spec, obs, unit, setup.config
            seen["values"] = jaxrl.sac.twin_critics.values(*critics)
        runs.append({name: np.asarray(x).tolist() for name, x in seen.items()})
    return {"obs": obs.tolist(), "steps": result.runs["steps"].tolist(), "runs": runs}


def main(root):
    for name, env in ODD_ENVS.items():
        result = jaxrl.train(env, ODD_CONFIG, 64, out=root / name, eval_episodes=2, progress=False)
        (root / name / "lock").unlink(missing_ok=True)
        (root / f"{name}.json").write_text(json.dumps(behaviour(result)) + "\n")
    for name, (env, config) in EXPERIMENTS.items():
        env = jaxrl.make_env(env, {"max_steps_in_episode": 10})
        options = {"eval_episodes": 2, "eval_every": 80, "log_every": 40, "progress": False}
        for stage, callback in {"finished": None, "half": stop_halfway}.items():
            out, seconds = root / f"{name}-{stage}", 0 if callback else 120
            with contextlib.suppress(HalfwayError):
                jaxrl.train(
                    env,
                    config,
                    160,
                    2,
                    out=out,
                    callback=callback,
                    checkpoint_seconds=seconds,
                    **options,
                )
            (out / "lock").unlink(missing_ok=True)
            for older in sorted(out.glob("waves/0000/*"))[:-1]:
                shutil.rmtree(older)
            out.with_suffix(".json").write_text(json.dumps(behaviour(jaxrl.load(out))) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
