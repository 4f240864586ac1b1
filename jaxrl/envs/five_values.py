"""The adapter for environments whose `step` returns `(obs, state, reward, done, info)`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.settings import checked_flag, checked_number
from jaxrl.envs.wrappers import Step, Wrapper
from jaxrl.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class FiveValueAdapter(Wrapper):
    """Gives an older environment gymnax 1.1's interface, by saying what its `done` means.

    The adapter starts each new episode itself, so a reset that would come a step late never does.

    Attributes:
        time_limit: The step at which `done` is a time limit rather than a termination, or None if
            it never is. The adapter also cuts episodes there, should the environment not.
        resets_on_done: Whether `step` returns the next episode's observation along with `done`.
            That hides the last one, so the adapter calls `step_env` instead.
    """

    time_limit: int | None
    resets_on_done: bool

    def __post_init__(self) -> None:
        resets = checked_flag("resets_on_done", self.resets_on_done)
        object.__setattr__(self, "resets_on_done", resets)
        if self.time_limit is None:
            return
        checked_number("time_limit", self.time_limit, int, low=1)
        if self.resets_on_done and not hasattr(type(self.env), "step_env"):
            raise InputError(
                "At a time limit, learning needs the episode's last observation, which this "
                "environment's reset discards. Make it without automatic resets."
            )

    def reset(self, key: jax.Array, params: Any = None) -> tuple[Any, Any]:
        obs, state = self.env.reset(key, params)
        return obs, (state, jnp.int32(0))

    def step(self, key: jax.Array, state: Any, action: Any, params: Any = None) -> Step:
        (step_key, reset_key), (inner, time) = jax.random.split(key), state
        step = self.env.step_env if self.resets_on_done and self.time_limit else self.env.step
        last_obs, inner, reward, done, info = step(step_key, inner, action, params)
        truncated = jnp.asarray(self.time_limit is not None and time + 1 >= self.time_limit)
        terminated = jnp.logical_and(done, ~truncated)
        choose = functools.partial(jax.lax.select, terminated | truncated)
        fresh, going_on = self.reset(reset_key, params), (last_obs, (inner, time + 1))
        obs, state = jax.tree.map(
            lambda a, b: choose(jnp.asarray(a), jnp.asarray(b, jnp.asarray(a).dtype)),
            fresh,
            going_on,
        )
        return obs, state, reward, terminated, truncated, {**info, "final_observation": last_obs}
