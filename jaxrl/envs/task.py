"""Any gymnax environment as the loops see it: true shapes, stable dtypes, whole transitions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments.minatar import MinAsterix
from gymnax.environments.misc import Snake

from jaxrl.blocks.settings import is_traced
from jaxrl.blocks.spaces import Box, PyTree, Spec, clip_actions
from jaxrl.blocks.transition import Transition
from jaxrl.envs.five_values import FiveValueAdapter
from jaxrl.envs.make import NO_LIMIT
from jaxrl.envs.wrappers import ActionRepeat, layers, own_reward
from jaxrl.errors import InputError
from jaxrl.xla.platforms import by_platform
from jaxrl.xla.rewrites import without_waits


class Envs(NamedTuple):
    """Parallel environments, each partway through an episode."""

    obs: PyTree
    state: PyTree
    episode_return: jax.Array
    episode_length: jax.Array


class Episodes(NamedTuple):
    """Returns and lengths, which count where `ended` is true."""

    ended: jax.Array
    returns: jax.Array
    lengths: jax.Array


class Task(struct.PyTreeNode):
    """An environment with its parameters, which are the only leaves."""

    params: Any
    env: Any = struct.field(pytree_node=False)
    spec: Spec = struct.field(pytree_node=False)
    shared_luck: bool = struct.field(pytree_node=False, default=False)  # one key for all envs
    bounds_unsure: bool = struct.field(pytree_node=False, default=False)

    @property
    def name(self) -> str:
        """The environment's name, as presets list it."""
        return str(getattr(self.env, "name", type(self.env).__name__))

    @property
    def time_limit(self) -> int | None:
        """The most steps that an episode can take, if that is known."""
        limit = getattr(self.params, "max_steps_in_episode", None)
        for layer in reversed(layers(self.env)):
            limit = layer.time_limit if isinstance(layer, FiveValueAdapter) else limit
            if isinstance(layer, ActionRepeat) and limit is not None and not is_traced(limit):
                limit = limit if limit >= NO_LIMIT else limit / layer.repeats
        if limit is None or is_traced(limit) or limit >= NO_LIMIT:
            return None
        return int(np.ceil(limit))

    def watching_bounds(self) -> "Task":
        """For parameters that `spec` was not made from, and that must keep its action bounds.

        Other bounds are refused. Where that cannot be known yet, they make every reward NaN.
        """
        if not isinstance(self.spec.action, Box):
            return self
        if any(map(is_traced, jax.tree.leaves(self.params))):
            return self.replace(bounds_unsure=True)
        with jax.ensure_compile_time_eval():
            if self._bounds_moved():
                raise InputError(
                    "These parameters change the actions' bounds. Call make_train anew."
                )
        return self

    def reset(self, key: jax.Array, count: int, clock: Any = 0) -> Envs:
        """Start `count` episodes. A world that changes over time starts as it is at `clock`."""
        obs, state = self._in_each(self.env.reset, key, count)
        if hasattr(type(self.env), "fast_forward"):
            state = jax.vmap(self.env.fast_forward, (0, None))(state, clock)
        return Envs(self._typed(obs), strong(state), jnp.zeros(count), jnp.zeros(count, jnp.int32))

    def step(self, key: jax.Array, envs: Envs, action: Any) -> tuple[Envs, Transition, Episodes]:
        """Step every environment, and reset those whose episodes end."""
        space = self.spec.action
        applied = clip_actions(space, action)
        obs, state, reward, terminated, truncated, info = self._in_each(
            self._step_one, key, len(action), envs.state, applied.astype(space.dtype)
        )

        if self.bounds_unsure:
            reward = jnp.where(self._bounds_moved(), jnp.nan, reward)
            info = {**info, "original_reward": own_reward(reward, info) + 0 * reward}

        def per_env(x: Any, dtype: Any) -> jax.Array:
            return jnp.asarray(x, dtype).reshape(len(action))

        transition = Transition(
            obs=envs.obs,
            action=action,
            reward=per_env(reward, jnp.float32),
            next_obs=self._typed(info["final_observation"]),
            terminated=per_env(terminated, bool),
            truncated=per_env(truncated, bool),
        )
        returns = envs.episode_return + per_env(own_reward(reward, info), jnp.float32)
        episodes = Episodes(transition.done, returns, envs.episode_length + 1)
        running = [jnp.where(episodes.ended, 0, x) for x in (episodes.returns, episodes.lengths)]
        return Envs(self._typed(obs), strong(state), *running), transition, episodes

    def _step_one(self, *arguments: Any) -> Any:
        step = functools.partial(self.env.step, *arguments)
        if type(layers(self.env)[-1]) not in (MinAsterix, Snake):
            return step()
        # One seeks a free slot among eight in a loop, and the other branches to place an apple.
        return by_platform(step, lambda: without_waits(step, passes=7))

    def _bounds_moved(self) -> jax.Array:
        now, (low, high) = self.env.action_space(self.params), cast(Box, self.spec.action).bounds
        return jnp.any((jnp.float32(now.low) != low) | (jnp.float32(now.high) != high))

    def _in_each(self, method: Callable[..., Any], key: jax.Array, count: int, *each: Any) -> Any:
        keys, axis = (key, None) if self.shared_luck else (jax.random.split(key, count), 0)
        mapped = jax.vmap(lambda key, x: method(key, *x, self.params), (axis, 0), axis_size=count)
        return mapped(keys, each)

    def _typed(self, obs: PyTree) -> PyTree:
        return jax.tree.map(lambda space, x: jnp.asarray(x, space.dtype), self.spec.obs, obs)


def strong(tree: PyTree) -> PyTree:
    """`tree` without weak types, which would change after a step and compile a loop twice."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)
