"""The mean return of uniformly random actions on each task of the named suites.

python benchmarks/random_scores.py
"""

import jax

import jaxrl
from jaxrl.core.masks import uniform
from jaxrl.envs.adapt import make_task
from jaxrl.envs.suites import SUITES, named

EPISODES = 2_000


class Config(jaxrl.RolloutConfig):
    """Of an agent that never learns."""


def random_score(env):
    spec = make_task(env).spec

    def act(key, state, obs, config, step=0, greedy=False):
        return uniform(key, spec, obs), None

    def update(key, state, batch, config):
        return state, {}

    jaxrl.register(jaxrl.Algorithm("random", Config, lambda *_: jax.numpy.zeros(1), act, update))
    return jaxrl.train(env, Config(), 1, eval_episodes=EPISODES, progress=False).scores()[0]


if __name__ == "__main__":
    for suite in SUITES:
        for name, env in named(suite).items():
            print(f"{name}: {random_score(env):.4g}", flush=True)
