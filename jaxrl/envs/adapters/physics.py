"""What Brax and MuJoCo Playground share: one state with `obs`, `reward` and `done`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.settings import checked_number
from jaxrl.core.spaces import Box, PyTree
from jaxrl.envs.adapters.games import Game, Move
from jaxrl.errors import InputError

BATCHING_OR_ENDING = ("AutoReset", "Vmap", "Episode", "Eval")  # in the names of Brax's wrappers


class Physics(Game):
    """`episode_length` counts the environment's own steps, of which an action lasts `repeat`."""

    privileged = ("privileged_state",)

    def __init__(self, env: Any, episode_length: int, repeat: int) -> None:
        layer = env
        while layer is not None:
            if any(word in type(layer).__name__ for word in BATCHING_OR_ENDING):
                raise InputError(
                    f"jaxrl batches, cuts and resets episodes itself. Give the environment without "
                    f"its {type(layer).__name__}."
                )
            layer = vars(layer).get("env")
        self.env, self.actions = env, Box(-1, 1, (env.action_size,))
        self.repeat = checked_number("action_repeat", repeat, int, low=1)
        self.limit = -(-checked_number("episode_length", episode_length, int, low=1) // self.repeat)

    def first(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        state = self.env.reset(key)
        return state.obs, state

    def move(self, key: jax.Array, state: Any, action: PyTree, params: Any) -> Move:
        def again(so_far: Any, _: None) -> tuple[Any, None]:
            new = self.env.step(jax.tree.map(lambda x: x, so_far), action)
            new = new.replace(reward=so_far.reward + new.reward)
            return jax.tree.map(lambda *x: jnp.where(so_far.done, *x), so_far, new), None

        state = self.env.step(state, action)
        if self.repeat > 1:
            state = jax.lax.scan(again, state, length=self.repeat - 1)[0]
        return Move(state.obs, state, state.reward, state.done, info=state.metrics)

    def draw(self, state: Any, params: Any) -> Any:
        import mujoco

        try:
            return np.asarray(self.render(state))
        except mujoco.FatalError as error:
            raise InputError(
                f"MuJoCo cannot draw here: {error}. Without a display, set MUJOCO_GL=egl or osmesa."
            ) from error

    def render(self, state: Any) -> Any:
        return self.env.render(state)
