"""Craftax and Craftax-Classic."""

import functools
import importlib
from typing import Any

import jax
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name

from jaxrl.core.settings import MAX_COUNT
from jaxrl.core.spaces import Discrete, PyTree
from jaxrl.envs.adapters.games import Game, Move, Played, played

TILE_PIXELS = 16


class _Craftax(Game):
    costly_reset = True  # it builds a world

    def __init__(self, env: Any, params: Any = None) -> None:
        self.env, self.params = env, params or env.default_params
        self.actions = Discrete(env.action_space(self.params).n)

    def first(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        return self.env.reset_env(key, params)

    def move(self, key: jax.Array, state: PyTree, action: PyTree, params: Any) -> Move:
        obs, state, reward, done, info = self.env.step_env(key, state, action, params)
        terminated = self.env.is_terminal(state, params.replace(max_timesteps=MAX_COUNT))
        return Move(obs, state, reward, terminated, done & ~terminated, info)

    def time_limit(self, params: Any) -> Any:
        return params.max_timesteps

    def draw(self, state: Any, params: Any) -> Any:
        return np.uint8(
            _renderer(type(state).__module__.rpartition(".")[0].removesuffix(".envs"))(state)
        )


@functools.cache
def _renderer(package: str) -> Any:
    renderer = importlib.import_module(f"{package}.renderer")
    return jax.jit(renderer.make_craftax_pixel_renderer(TILE_PIXELS))


def names() -> list[str]:
    return [
        f"Craftax{game}-{obs}-v1" for game in ("", "-Classic") for obs in ("Symbolic", "Pixels")
    ]


def make(name: str) -> Played:
    return adapt(make_craftax_env_from_name(name, auto_reset=False))


def adapt(env: Any) -> Played:
    """An environment, or an `(env, params)` pair."""
    return played(_Craftax(*env) if isinstance(env, tuple | list) else _Craftax(env))
