"""Jumanji."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from jumanji import specs, wrappers

from jaxrl.core.masks import MASK
from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, PyTree
from jaxrl.envs.adapters.games import Game, Move, Played, check_download, played
from jaxrl.errors import InputError

NEVER = 2**30
MOST_KINDS = 256  # an observed integer with more values is a count, and is not one-hot encoded
BATCHING_OR_ENDING = wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper


class _Jumanji(Game):
    def __init__(self, env: Any) -> None:
        while isinstance(env, BATCHING_OR_ENDING):
            env = env._env
        if env.reward_spec.shape and not isinstance(env, wrappers.MultiToSingleWrapper):
            raise InputError(
                f"{type(env.unwrapped).__name__} has a reward for each of several agents, and "
                "jaxrl trains one. To control them all, wrap it in Jumanji's MultiToSingleWrapper."
            )
        self.env, self.endless = env, _without_limit(env)
        mask = getattr(env.observation_spec, MASK, None)
        self.actions = _actions(env.action_spec, mask)
        counts = getattr(self.actions, "counts", ())
        self.has_own_masks = bool(counts) and mask is not None and mask.shape != counts

    def first(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        state, timestep = self.env.reset(key)
        return self._obs(timestep), state

    def move(self, key: jax.Array, state: PyTree, action: PyTree, params: Any) -> Move:
        after, timestep = self.env.step(state, action)
        # Most tasks give a time limit the discount of a termination, so ask one without a limit.
        own = timestep if self.endless is None else self.endless.step(state, action)[1]
        terminated = own.last() & (own.discount == 0)
        truncated = timestep.last() & ~terminated
        return Move(
            self._obs(timestep), after, timestep.reward, terminated, truncated, timestep.extras
        )

    def time_limit(self, params: Any) -> Any:
        return None if self.endless is None else self.env.unwrapped.time_limit + 1

    def observed(self, shapes: PyTree) -> PyTree:
        def space(path: Any, found: Any) -> Any:
            spec = self.env.observation_spec
            for entry in path:
                spec = getattr(spec, entry.key, None)
            is_kind = isinstance(spec, specs.DiscreteArray) and spec.num_values <= MOST_KINDS
            return Discrete(int(spec.num_values)) if is_kind and not found.shape else found

        return jax.tree.map_with_path(space, super().observed(shapes))

    def draw(self, state: Any, params: Any) -> Any:
        import matplotlib.pyplot as plt

        from jaxrl.envs.video import pixels

        self.env.render(state)
        return pixels(plt.gcf())

    def _obs(self, timestep: Any) -> PyTree:
        obs = _as_dicts(timestep.observation)
        return {**obs, MASK: obs[MASK].ravel()} if self.has_own_masks else obs


def names() -> list[str]:
    return list(jumanji.registered_environments())


def make(name: str, download: bool = False, **arguments: Any) -> Played:
    if name.startswith("Sokoban") and "generator" not in arguments:
        check_download(name, "its levels", download)
    return adapt(jumanji.make(name, **arguments))


def adapt(env: Any) -> Played:
    return played(_Jumanji(env))


def _without_limit(env: Any) -> Any:
    """A copy that never runs out of time, or None if the environment never does."""
    if isinstance(env, BATCHING_OR_ENDING):
        raise InputError(f"jaxrl batches and resets itself. Leave out {type(env).__name__}.")
    endless = object.__new__(type(env))
    vars(endless).update(vars(env))
    if isinstance(env, wrappers.Wrapper):
        endless._env = _without_limit(env._env)
        return endless._env and endless
    endless.time_limit = NEVER
    return endless if getattr(env, "time_limit", None) else None


def _actions(spec: Any, mask: Any) -> Any:
    if isinstance(spec, specs.DiscreteArray):
        return Discrete(int(spec.num_values))
    if isinstance(spec, specs.MultiDiscreteArray):
        return MultiDiscrete(np.asarray(spec.num_values), received=spec.dtype)
    if jnp.issubdtype(spec.dtype, jnp.integer) and mask is not None:  # an index for each vehicle
        return MultiDiscrete(np.full(spec.shape, mask.shape[-1]), received=spec.dtype)
    return Box(spec.minimum, spec.maximum, spec.shape, spec.dtype)


def _as_dicts(obs: Any) -> PyTree:
    if dataclasses.is_dataclass(obs) or hasattr(obs, "_asdict"):
        entries = vars(obs) if dataclasses.is_dataclass(obs) else obs._asdict()
        return {name: _as_dicts(x) for name, x in entries.items()}
    return obs
