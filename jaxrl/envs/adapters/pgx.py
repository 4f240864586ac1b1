"""Pgx's one-player games."""

import io
from typing import Any

import jax
import numpy as np
import pgx
from PIL import Image

from jaxrl.core.masks import MASK
from jaxrl.core.settings import checked_number
from jaxrl.core.spaces import Discrete, PyTree
from jaxrl.envs.adapters.games import Game, Move, Played, played
from jaxrl.errors import InputError


class _Pgx(Game):
    def __init__(self, env: Any, limit: int | None) -> None:
        if env.num_players > 1:
            raise InputError(
                f"{env.id} is a game of {env.num_players} players, and jaxrl trains one agent "
                "alone. Pgx's one-player games are 2048 and minatar-*."
            )
        self.env, self.limit = env, limit
        self.actions = Discrete(len(jax.eval_shape(env.init, jax.random.key(0)).legal_action_mask))

    def first(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        state = self.env.init(key)
        return _obs(state), state

    def move(self, key: jax.Array, state: Any, action: PyTree, params: Any) -> Move:
        state = self.env.step(state, action, key)
        return Move(_obs(state), state, state.rewards[0], state.terminated, state.truncated)

    def draw(self, state: Any, params: Any) -> Any:
        import resvg_py

        picture = resvg_py.svg_to_bytes(state.to_svg(), background="white", dpi=96)
        return np.asarray(Image.open(io.BytesIO(bytes(picture))).convert("RGB"))


def names() -> list[str]:
    return list(pgx.available_envs())


def make(name: str, episode_length: int | None = None) -> Played:
    if episode_length is not None:
        episode_length = checked_number("episode_length", episode_length, int, low=1)
    return played(_Pgx(pgx.make(name), episode_length))


def adapt(env: Any) -> Played:
    return played(_Pgx(env, None))


def _obs(state: Any) -> PyTree:
    return {"observation": state.observation, MASK: state.legal_action_mask}
