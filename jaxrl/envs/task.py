"""Any gymnax environment as the loops see it: true shapes, stable dtypes, whole transitions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import bsuite, minatar, misc

from jaxrl.blocks.settings import is_traced
from jaxrl.blocks.spaces import NO_BOUND, Box, PyTree, Spec
from jaxrl.blocks.transition import Transition
from jaxrl.envs.five_values import FiveValueAdapter
from jaxrl.envs.make import NO_LIMIT
from jaxrl.envs.wrappers import ActionRepeat, layers, own_reward
from jaxrl.xla.platforms import by_platform
from jaxrl.xla.rewrites import without_waits

# gymnax reports these tasks' ends as time limits, where the originals end for good. All but Freeway
# show the agent the time. Freeway's own timer is 2,500 steps, so a shorter limit is just a limit.
ENDS_ON_TIME = {
    bsuite.DiscountingChain: 0,
    misc.BernoulliBandit: 0,
    misc.GaussianBandit: 0,
    misc.MetaMaze: 0,
    misc.PointRobot: 0,
    minatar.MinFreeway: 2_500,
}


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
    bounds_may_move: bool = struct.field(pytree_node=False, default=False)

    @property
    def name(self) -> str:
        """The environment's name, as presets list it."""
        return str(getattr(self.env, "name", type(layers(self.env)[-1]).__name__))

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

    def with_params(self, params: Any) -> "Task":
        """With parameters that `spec` was not made from. Actions stretch to any new bounds."""
        return self.replace(params=params, bounds_may_move=isinstance(self.spec.action, Box))

    def applied(self, action: Any) -> jax.Array:
        """An agent's actions as the environment receives them."""
        space = self.spec.action
        if not (self.bounds_may_move and isinstance(space, Box)):
            return space.applied(action)
        now, (low, high) = self.env.action_space(self.params), space.bounds
        stretched = now.low + (space.to_unit(action) + 1) / 2 * (now.high - now.low)
        shifted = action + jnp.where(low > -NO_BOUND, now.low - low, now.high - high)
        moved = jnp.where(space.bounded, stretched, shifted)
        action = jnp.where((now.low == low) & (now.high == high), action, moved)
        unbounded = Box(-np.inf, np.inf, space.shape, space.dtype)
        return unbounded.applied(jnp.clip(action, now.low, now.high))

    def reset(self, key: jax.Array, count: int, clock: Any = 0) -> Envs:
        """Start `count` episodes. A world that changes over time starts as it is at `clock`."""
        obs, state = self._in_each(self.env.reset, key, count)
        if hasattr(type(self.env), "fast_forward"):
            state = jax.vmap(self.env.fast_forward, (0, None))(state, clock)
        return Envs(self._typed(obs), strong(state), jnp.zeros(count), jnp.zeros(count, jnp.int32))

    def step(self, key: jax.Array, envs: Envs, action: Any) -> tuple[Envs, Transition, Episodes]:
        """Step every environment, and reset those whose episodes end."""
        obs, state, reward, terminated, truncated, info = self._in_each(
            self._step_one, key, len(action), envs.state, self.applied(action)
        )
        if (shortest := ENDS_ON_TIME.get(type(layers(self.env)[-1]))) is not None:
            terminated |= truncated & (self.params.max_steps_in_episode >= shortest)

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
        if type(layers(self.env)[-1]) not in (minatar.MinAsterix, misc.Snake):
            return step()
        # One seeks a free slot among eight in a loop, and the other branches to place an apple.
        return by_platform(step, lambda: without_waits(step, passes=7))

    def _in_each(self, method: Callable[..., Any], key: jax.Array, count: int, *each: Any) -> Any:
        keys, axis = (key, None) if self.shared_luck else (jax.random.split(key, count), 0)
        mapped = jax.vmap(lambda key, x: method(key, *x, self.params), (axis, 0), axis_size=count)
        return mapped(keys, each)

    def _typed(self, obs: PyTree) -> PyTree:
        return jax.tree.map(lambda space, x: jnp.asarray(x, space.dtype), self.spec.obs, obs)


def strong(tree: PyTree) -> PyTree:
    """`tree` without weak types, which would change after a step and compile a loop twice."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)
