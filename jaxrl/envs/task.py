"""The adapter from gymnax's interface to the environment contract."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import bsuite, minatar, misc

from jaxrl.core.environment import Environment, Step
from jaxrl.core.settings import is_traced
from jaxrl.core.spaces import NO_BOUND, Box, PyTree
from jaxrl.envs.five_values import FiveValueAdapter
from jaxrl.envs.make import NO_LIMIT
from jaxrl.envs.wrappers import ActionRepeat, layers
from jaxrl.xla.platforms import by_platform
from jaxrl.xla.rewrites import without_waits

# gymnax reports these tasks' ends as time limits, where they end for good and show the agent the
# time. Freeway hides its timer, so ending there would be a loss that no state can explain.
ENDS_ON_TIME = (
    bsuite.DiscountingChain,
    misc.BernoulliBandit,
    misc.GaussianBandit,
    misc.MetaMaze,
    misc.PointRobot,
)


class Task(Environment):
    """A gymnax environment, under any wrappers."""

    env: Any = struct.field(pytree_node=False)
    bounds_may_move: bool = struct.field(pytree_node=False, default=False)

    @property
    def name(self) -> str:
        return str(getattr(self.env, "name", type(self.layers[0]).__name__))

    @property
    def time_limit(self) -> int | None:
        limit = getattr(self.params, "max_steps_in_episode", None)
        for layer in self.layers:
            limit = layer.time_limit if isinstance(layer, FiveValueAdapter) else limit
            if isinstance(layer, ActionRepeat) and limit is not None and not is_traced(limit):
                limit = limit if limit >= NO_LIMIT else limit / layer.repeats
        if limit is None or is_traced(limit) or limit >= NO_LIMIT:
            return None
        return int(np.ceil(limit))

    @property
    def layers(self) -> list[Any]:
        return layers(self.env)[::-1]

    def with_params(self, params: Any) -> "Task":
        """With parameters that `spec` was not made from. Actions stretch to any new bounds."""
        is_box = isinstance(self.spec.action, Box) and hasattr(
            self.env.action_space(self.params), "low"
        )
        return self.replace(params=params, bounds_may_move=is_box)

    def applied(self, action: Any) -> jax.Array:
        space = self.spec.action
        if not (self.bounds_may_move and isinstance(space, Box)):
            return self.spec.applied(action)
        now, (low, high) = self.env.action_space(self.params), space.bounds
        stretched = now.low + (space.to_unit(action) + 1) / 2 * (now.high - now.low)
        shifted = action + jnp.where(low > -NO_BOUND, now.low - low, now.high - high)
        moved = jnp.where(space.bounded, stretched, shifted)
        action = jnp.where((now.low == low) & (now.high == high), action, moved)
        unbounded = Box(-np.inf, np.inf, space.shape, space.dtype)
        return unbounded.applied(jnp.clip(action, now.low, now.high))

    def begin(self, key: jax.Array, count: int, clock: Any) -> tuple[PyTree, PyTree]:
        obs, state = self._in_each(self.env.reset, key, count)
        if hasattr(type(self.env), "fast_forward"):  # a world that changes over time
            state = jax.vmap(self.env.fast_forward, (0, None))(state, clock)
        return obs, state

    def advance(self, key: jax.Array, state: PyTree, action: jax.Array) -> Step:
        obs, state, reward, terminated, truncated, info = self._in_each(
            self._step_one, key, len(jax.tree.leaves(action)[0]), state, action
        )
        if type(self.layers[0]) in ENDS_ON_TIME:
            terminated |= info.get("truncated", truncated)  # its own, and not a wrapper's
        return Step(obs, state, reward, terminated, truncated, info["final_observation"], info)

    def draw(self, state: PyTree) -> Any:
        from jaxrl.envs import gymnax_frames  # matplotlib is slow to import

        return gymnax_frames.draw(self.layers, state, self.params)

    def _step_one(self, *arguments: Any) -> Any:
        step = functools.partial(self.env.step, *arguments)
        known = all(type(x).__module__.startswith(("gymnax.", "jaxrl.")) for x in self.layers)
        if not known or type(self.layers[0]) not in (minatar.MinAsterix, misc.Snake):
            return step()  # a wrapper of the user's may have loops of any length
        # One seeks a free slot among eight in a loop, and the other branches to place an apple.
        return by_platform(step, lambda: without_waits(step, passes=7))

    def _in_each(self, method: Callable[..., Any], key: jax.Array, count: int, *each: Any) -> Any:
        keys, axis = (key, None) if self.shared_luck else (jax.random.split(key, count), 0)
        mapped = jax.vmap(lambda key, x: method(key, *x, self.params), (axis, 0), axis_size=count)
        return mapped(keys, each)
