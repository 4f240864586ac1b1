"""XLand-MiniGrid."""

from typing import Any

import jax
import numpy as np
import xminigrid
from xminigrid import benchmarks, wrappers

from jaxrl.core.settings import checked_number
from jaxrl.core.spaces import Box, Discrete, PyTree
from jaxrl.envs.adapters.games import Game, Move, Played, played
from jaxrl.errors import InputError, unknown

RESETTING = wrappers.GymAutoResetWrapper, wrappers.DmEnvAutoResetWrapper


class _XMiniGrid(Game):
    def __init__(self, env: Any, params: Any) -> None:
        while isinstance(env, RESETTING):
            env = env._env
        layer = env
        while isinstance(layer := getattr(layer, "_env", None), wrappers.Wrapper):
            if isinstance(layer, RESETTING):
                raise InputError(f"jaxrl resets episodes itself. Leave out {type(layer).__name__}.")
        self.env, self.params, self.actions = env, params, Discrete(env.num_actions(params))

    def first(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        timestep = self.env.reset(params, key)
        return timestep.observation, timestep

    def move(self, key: jax.Array, state: Any, action: PyTree, params: Any) -> Move:
        now = self.env.step(params, state, action)
        terminated = now.last() & (now.discount == 0)
        return Move(now.observation, now, now.reward, terminated, now.last() & ~terminated)

    def time_limit(self, params: Any) -> Any:
        return params.max_steps

    def observed(self, shapes: PyTree) -> PyTree:
        def space(x: Any) -> Box:  # its own views have two layers, of tiles and of colours
            scale = 1 if x.shape[-1:] == (2,) else None
            return Box(-np.inf, np.inf, x.shape, x.dtype, scale)

        return jax.tree.map(space, shapes)

    def draw(self, state: Any, params: Any) -> Any:
        return self.env.render(params.replace(render_mode="rgb_array"), state)


def names() -> list[str]:
    return list(xminigrid.registered_environments())


def make(name: str, benchmark: str | None = None, ruleset: int = 0, **arguments: Any) -> Played:
    env, params = xminigrid.make(name, **arguments)
    if hasattr(params, "ruleset"):
        if benchmark is None:
            raise InputError(
                f"{name} has no goal without a rule set. Name a benchmark, which is then "
                "downloaded, as in --env-arg benchmark=trivial-1m --env-arg ruleset=0."
            )
        if benchmark not in benchmarks.registered_benchmarks():
            raise unknown("benchmark", benchmark, benchmarks.registered_benchmarks())
        rules = xminigrid.load_benchmark(benchmark)
        index = checked_number("ruleset", ruleset, int, 0, rules.num_rulesets() - 1)
        params = params.replace(ruleset=rules.get_ruleset(index))
    return adapt((env, params))


def adapt(env: Any) -> Played:
    if not isinstance(env, tuple | list) or len(env) != 2:
        raise InputError("Give the (env, params) pair that xminigrid.make returns.")
    return played(_XMiniGrid(*env))
