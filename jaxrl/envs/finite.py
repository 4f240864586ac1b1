"""How the observations of gymnax's finite tasks map to the rows of a table."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments import bsuite, misc

from jaxrl.core.spec import States
from jaxrl.envs.wrappers import TRANSPARENT, layers

ROOMS_SIDE = 13


def known_states(env: Any, params: Any) -> States | None:
    """The states of an environment that declares them, or of one of gymnax's finite tasks."""
    *wrappers, core = layers(env)
    if any(type(wrapper) not in TRANSPARENT for wrapper in wrappers):
        return None  # the observations are no longer the task's own
    if type(core) is bsuite.Catch:
        return States(((core.rows - 1) * core.columns + 1) * core.columns, _ball_and_paddle)
    if type(core) is bsuite.DeepSea:
        return States(core.size**2 + 1, _lit_cell)
    if type(core) is misc.FourRooms and not core.use_visual_obs and not params.resample_goal_pos:
        return States(ROOMS_SIDE**2, _position)
    declared = getattr(type(core), "states", None)
    return declared if isinstance(declared, States) else None


def _lit_cell(board: jax.Array) -> jax.Array:
    """An empty board, which follows the last step, is a state of its own."""
    return jnp.where(board.any(), board.argmax(), board.size)


def _ball_and_paddle(board: jax.Array) -> jax.Array:
    return _lit_cell(board[:-1]) * board.shape[1] + board[-1].argmax()


def _position(obs: jax.Array) -> jax.Array:
    return obs[0] * ROOMS_SIDE + obs[1]
