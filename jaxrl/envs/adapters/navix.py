"""Navix."""

from typing import Any

import jax
import navix
import numpy as np
from navix import observations

from jaxrl.core.spaces import Box, Discrete, PyTree
from jaxrl.envs.adapters.games import Game, Move, Played, played
from jaxrl.errors import InputError, unknown

VIEWS = [
    f"{kind}{seen}" for kind in ("symbolic", "categorical", "rgb") for seen in ("", "_first_person")
]


class _Navix(Game):
    def __init__(self, env: Any) -> None:
        self.env, self.actions, self.limit = env, Discrete(len(env.action_set)), env.max_steps

    def first(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        timestep = self.env.reset(key)
        return timestep.observation, timestep

    def move(self, key: jax.Array, state: Any, action: PyTree, params: Any) -> Move:
        # As a constant, this lets the compiler drop Navix's own reset.
        now = self.env.step(state.replace(step_type=np.int32(0)), action)
        flags = now.is_termination(), now.is_truncation()
        return Move(now.observation, now, now.reward, *flags, now.info)

    def observed(self, shapes: PyTree) -> PyTree:
        symbols = observations.symbolic, observations.symbolic_first_person
        if self.env.observation_fn not in symbols:
            return super().observed(shapes)
        return Box(0, 255, shapes.shape, shapes.dtype, scale=1)

    def draw(self, state: Any, params: Any) -> Any:
        return np.asarray(jax.jit(observations.rgb)(state.state))


def names() -> list[str]:
    return list(navix.registry())


def make(name: str, observation_fn: Any = None, **arguments: Any) -> Played:
    if isinstance(observation_fn, str):
        if observation_fn not in VIEWS:
            raise unknown("observation_fn", observation_fn, VIEWS)
        observation_fn = getattr(observations, observation_fn)
    arguments |= {"observation_fn": observation_fn} if observation_fn else {}
    return adapt(navix.make(name, **arguments))


def adapt(env: Any) -> Played:
    if not isinstance(env, navix.Environment):
        raise InputError(f"Give the Navix environment itself, from navix.make, not {type(env)}.")
    return played(_Navix(env))
