"""Gymnasium environments as one batch in NumPy, which resets in the step that ends an episode."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from jaxrl.errors import InputError

COLUMNS = ("reward", "terminated", "truncated", "original_reward")  # and then any of `info`


@dataclasses.dataclass(frozen=True)
class Maker:
    """How to get environments.

    Attributes:
        make: Gives one environment or a vector one. If it `takes_count`, a vector one of that size.
        is_lent: It gives the user's own object, which is not ours to close or to copy.
        registered: Gymnasium's entries that it may ask for, which a worker would lack.
    """

    make: Callable[..., Any]
    takes_count: bool = False
    is_lent: bool = False
    registered: tuple[Any, ...] = dataclasses.field(default=(), compare=False)


class Outcome(NamedTuple):
    """`[batch, columns]` numbers, and for each array of the observation `[batch, 2, ...]`.

    The first of the two is to act on, and the second is what the step led to.
    """

    numbers: np.ndarray
    obs: list[np.ndarray]


def leaves(space: Any, value: Any) -> list[Any]:
    """The arrays in a value of a space, in the order of JAX's pytrees."""
    if isinstance(space, spaces.Dict):
        return [x for name in sorted(space) for x in leaves(space[name], value[name])]
    if isinstance(space, spaces.Tuple):
        return [x for pair in zip(space, value, strict=True) for x in leaves(*pair)]
    return [value]


def nested(space: Any, leaf: Callable[[Any], Any]) -> Any:
    """`leaf` of each of a space's parts in that same order, in its structure."""
    if isinstance(space, spaces.Dict):
        return {name: nested(space[name], leaf) for name in sorted(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(part, leaf) for part in space)
    return leaf(space)


def layers(env: Any) -> list[Any]:
    """Its wrappers, outermost first, and then the environment itself."""
    is_wrapper = isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    return [env, *(layers(env.env) if is_wrapper else [])]


def flat_info(info: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested names joined by "/"."""
    found: dict[str, Any] = {}
    for name, x in info.items():
        found |= flat_info(x, f"{prefix}{name}/") if isinstance(x, dict) else {f"{prefix}{name}": x}
    return found


class Simulator:
    """`count` environments. Actions come as a `[batch, elements]` matrix."""

    def __init__(self, envs: list[Any], is_lent: bool, logged: tuple[str, ...]) -> None:
        self.envs, self.is_lent, self.logged = envs, is_lent, logged
        self.info: Mapping[str, Any] = {}  # of the latest step
        self.is_vector = isinstance(env := envs[0], VectorEnv)
        self.count = env.num_envs if self.is_vector else len(envs)
        self.obs_space = env.single_observation_space if self.is_vector else env.observation_space
        self.action_space = env.single_action_space if self.is_vector else env.action_space
        self.parts = leaves(self.obs_space, nested(self.obs_space, lambda part: part))

    def reset(self, seeds: np.ndarray) -> Outcome:
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Outcome:
        raise NotImplementedError

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # one's error must not leave the others open
            for env in [] if self.is_lent else self.envs:
                stack.callback(env.close)

    def _blank(self) -> Outcome:
        numbers = np.zeros((self.count, len(COLUMNS) + len(self.logged)), np.float32)
        return Outcome(numbers, [np.empty((self.count, 2, *x.shape), x.dtype) for x in self.parts])

    def _show(self, outcome: Outcome, where: Any, obs: Any) -> None:
        for array, x in zip(outcome.obs, leaves(self.obs_space, obs), strict=True):
            array[where] = x

    def _action(self, numbers: np.ndarray) -> Any:
        used = 0

        def take(space: Any) -> Any:
            nonlocal used
            start, used = used, used + math.prod(space.shape)
            part = numbers[..., start:used].astype(space.dtype)
            return part.reshape((*numbers.shape[:-1], *space.shape))[()]

        return nested(self.action_space, take)


class Singles(Simulator):
    """Separate environments, one after another."""

    def reset(self, seeds: np.ndarray) -> Outcome:
        outcome = self._blank()
        for row, (env, seed) in enumerate(zip(self.envs, seeds.tolist(), strict=True)):
            obs, _ = env.reset(seed=seed)
            for space, x in zip(
                self.parts, map(np.asarray, leaves(self.obs_space, obs)), strict=True
            ):
                if x.shape != space.shape or (space.dtype.kind != "f" and (x % 1).any()):
                    raise InputError(f"The observation {x!r} is not of its space, {space}.")
            self._show(outcome, row, obs)
        return outcome

    def step(self, actions: np.ndarray) -> Outcome:
        outcome = self._blank()
        for row, env in enumerate(self.envs):
            obs, reward, terminated, truncated, self.info = env.step(self._action(actions[row]))
            own = self.info.get("original_reward", reward)
            outcome.numbers[row, : len(COLUMNS)] = reward, terminated, truncated, own
            self._show(outcome, row, obs)
            if terminated or truncated:
                info = flat_info(self.info)
                outcome.numbers[row, len(COLUMNS) :] = [info.get(x, np.nan) for x in self.logged]
                self._show(outcome, (row, 0), env.reset()[0])
        return outcome


class Vector(Simulator):
    """A vector environment, under any auto-reset mode."""

    def reset(self, seeds: np.ndarray) -> Outcome:
        (env,), outcome = self.envs, self._blank()
        # The attribute comes first, since all that wrap one class write their mode in one dict.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # That wrapper clears the counts of all environments whenever one is reset.
        self.counts_episodes = any(isinstance(x, RecordEpisodeStatistics) for x in layers(env))
        is_gymnasiums = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if self.mode == AutoresetMode.NEXT_STEP and not is_gymnasiums:
            raise InputError(
                f"{env} resets a step late, and only SyncVectorEnv and AsyncVectorEnv are known to "
                "reset on demand. Use vectorization_mode='sync', or reset in the same step."
            )
        obs, _ = env.reset(seed=seeds.tolist() if is_gymnasiums else int(seeds[0]))
        self._show(outcome, (slice(None), 0), obs)
        self._show(outcome, (slice(None), 1), obs)
        return outcome

    def step(self, actions: np.ndarray) -> Outcome:
        (env,), outcome = self.envs, self._blank()
        obs, reward, terminated, truncated, info = env.step(self._action(actions))
        self._show(outcome, (slice(None), 0), obs)
        self._show(outcome, (slice(None), 1), obs)
        ended, last = np.logical_or(terminated, truncated), info | info.get("final_info", {})
        own = _entry(info, "original_reward", reward)
        own = np.where(ended, _entry(last, "original_reward", reward), own)
        self.info = flat_info(last)
        if self.mode != AutoresetMode.SAME_STEP and self.counts_episodes:
            self.info = {k: x for k, x in self.info.items() if not k.startswith("episode/")}
        logged = [_entry(self.info, name, np.nan * ended) for name in self.logged]
        outcome.numbers[:] = np.stack([reward, terminated, truncated, own, *logged], 1)
        if self.mode == AutoresetMode.SAME_STEP:
            for row in np.flatnonzero(ended):
                self._show(outcome, (row, 1), info["final_obs"][row])
        elif ended.any():
            fresh, _ = env.reset(options={"reset_mask": ended})
            for array, x in zip(outcome.obs, leaves(self.obs_space, fresh), strict=True):
                array[ended, 0] = x[ended]
        return outcome


def _entry(info: Mapping[str, Any], name: str, default: Any) -> Any:
    """A vector environment flags the rows that have an entry, under its name with an underscore."""
    folder, slash, own = name.rpartition("/")
    return np.where(info.get(f"{folder}{slash}_{own}", name in info), info.get(name, 0), default)


def simulator(maker: Maker, count: int, logged: tuple[str, ...] = ()) -> Simulator:
    """`count` new environments, or as many as a vector environment has."""
    for spec in maker.registered:
        gymnasium.registry.setdefault(spec.id, spec)
    with contextlib.ExitStack() as on_failure:
        envs: list[Any] = []
        while len(envs) < count and not any(isinstance(x, VectorEnv) for x in envs[:1]):
            env: Any = maker.make(count) if maker.takes_count else maker.make()
            if not isinstance(env, VectorEnv if maker.takes_count else gymnasium.Env | VectorEnv):
                raise InputError(
                    "A function as env must make a Gymnasium environment, or a vector one of the "
                    f"size that it is given, not {type(env)}."
                )
            if not maker.is_lent:
                on_failure.callback(env.close)
            if isinstance(env, VectorEnv) and maker.takes_count and env.num_envs != count:
                raise InputError(f"Asked for {count} environments, env made {env.num_envs}.")
            if any(env.unwrapped is other.unwrapped for other in envs):
                raise InputError("A function as env must make a new environment at each call.")
            envs.append(env)
        made = (Vector if isinstance(envs[0], VectorEnv) else Singles)(envs, maker.is_lent, logged)
        on_failure.pop_all()
        return made
