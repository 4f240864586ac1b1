"""Wrappers that keep gymnax's interface: image preprocessing, sticky actions and hiding.

Give them to `make_env` as classes, or through `functools.partial` to set their options.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.wrappers import purerl

from jaxrl.core.settings import checked_number
from jaxrl.errors import InputError, unknown

# obs, state, reward, terminated, truncated, info
Step = tuple[Any, Any, jax.Array, jax.Array, jax.Array, dict[str, Any]]


def own_reward(reward: jax.Array, info: dict[str, Any]) -> jax.Array:
    """The environment's reward before any wrapper changed it. Reported returns sum this."""
    return jnp.asarray(info.get("original_reward", reward), jnp.float32)


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """Passes everything through. Equal wrappers share compiled programs."""

    env: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)


def layers(env: Any) -> list[Any]:
    """The wrappers around an environment, outermost first, and then the environment itself."""
    if isinstance(env, Wrapper | purerl.GymnaxWrapper):
        return [env, *layers(env.env if isinstance(env, Wrapper) else env._env)]
    return [env]


@dataclasses.dataclass(frozen=True)
class ClipReward(Wrapper):
    """Learn from the sign of the reward. Reported returns stay unclipped."""

    def step(self, key: jax.Array, state: Any, action: Any, params: Any = None) -> Step:
        obs, state, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        info = {**info, "original_reward": own_reward(reward, info)}
        return obs, state, jnp.sign(reward), terminated, truncated, info


@dataclasses.dataclass(frozen=True)
class ActionRepeat(Wrapper):
    """Hold each action for `repeats` frames or until the episode ends, summing the rewards."""

    repeats: int = 4

    def __post_init__(self) -> None:
        checked_number("repeats", self.repeats, int, low=1)

    def step(self, key: jax.Array, state: Any, action: Any, params: Any = None) -> Step:
        def frame(key: jax.Array, state: Any) -> Step:
            obs, state, reward, terminated, truncated, info = self.env.step(
                key, state, action, params
            )
            info = {**info, "original_reward": own_reward(reward, info)}
            return obs, state, jnp.float32(reward), terminated, truncated, info

        def repeat(so_far: Step, key: jax.Array) -> tuple[Step, None]:
            _, state, total, was_terminated, was_truncated, old_info = so_far
            obs, state, reward, terminated, truncated, info = frame(key, state)
            info["original_reward"] += old_info["original_reward"]
            new = (obs, state, total + reward, terminated, truncated, info)
            ended = jnp.logical_or(was_terminated, was_truncated)
            return jax.tree.map(functools.partial(jnp.where, ended), so_far, new), None

        keys = jax.random.split(key, self.repeats)
        return jax.lax.scan(repeat, frame(keys[0], state), keys[1:])[0]


@dataclasses.dataclass(frozen=True)
class StickyActions(Wrapper):
    """With some probability, repeat the last action. Each episode starts holding action 0."""

    probability: float = 0.1

    def __post_init__(self) -> None:
        checked_number("probability", self.probability, float, low=0, high=1)

    def reset(self, key: jax.Array, params: Any = None) -> tuple[Any, Any]:
        obs, state = self.env.reset(key, params)
        space = self.env.action_space(params or self.env.default_params)
        return obs, (state, jnp.zeros(space.shape, space.dtype))

    def step(self, key: jax.Array, state: Any, action: Any, params: Any = None) -> Step:
        stick_key, key = jax.random.split(key)
        state, held = state
        action = jnp.where(jax.random.bernoulli(stick_key, self.probability), held, action)
        obs, state, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        held = jnp.where(terminated | truncated, 0, action)
        return obs, (state, held), reward, terminated, truncated, info


@dataclasses.dataclass(frozen=True)
class FrameStack(Wrapper):
    """Join the last `frames` observations along their last axis, oldest first.

    An episode starts with copies of its first frame, so a stack never mixes two episodes.
    """

    frames: int = 4

    def __post_init__(self) -> None:
        checked_number("frames", self.frames, int, low=1)

    def observation_space(self, params: Any) -> spaces.Box:
        space = _box(self, params)
        low, high = (self._fill(jnp.broadcast_to(x, space.shape)) for x in (space.low, space.high))
        return spaces.Box(low, high, low.shape, space.dtype)

    def reset(self, key: jax.Array, params: Any = None) -> tuple[Any, Any]:
        obs, state = self.env.reset(key, params)
        return self._fill(obs), (state, self._fill(obs))

    def step(self, key: jax.Array, state: Any, action: Any, params: Any = None) -> Step:
        state, stack = state
        obs, state, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        final = jnp.concatenate([stack[..., obs.shape[-1] :], info["final_observation"]], -1)
        stack = jnp.where(terminated | truncated, self._fill(obs), final)
        info = {**info, "final_observation": final}
        return stack, (state, stack), reward, terminated, truncated, info

    def _fill(self, frame: jax.Array) -> jax.Array:
        return jnp.concatenate([frame] * self.frames, -1)


@dataclasses.dataclass(frozen=True)
class _ObservationWrapper(Wrapper):
    """Passes every observation through `_shown`, an episode's last one too."""

    def reset(self, key: jax.Array, params: Any = None) -> tuple[Any, Any]:
        obs, state = self.env.reset(key, params)
        return self._shown(obs), state

    def step(self, key: jax.Array, state: Any, action: Any, params: Any = None) -> Step:
        obs, state, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        info = {**info, "final_observation": self._shown(info["final_observation"])}
        return self._shown(obs), state, reward, terminated, truncated, info

    def _shown(self, obs: Any) -> Any:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Hide(_ObservationWrapper):
    """Remove `parts` of an observation: positions along its last axis, or the names in a dict."""

    parts: Sequence[int] | Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.parts, str) or not np.iterable(self.parts) or not len(self.parts):
            raise InputError(f"parts must list what to hide, such as [1, 3], not {self.parts!r}.")
        object.__setattr__(self, "parts", tuple(self.parts))

    def observation_space(self, params: Any) -> Any:
        if isinstance(entries := getattr(self.env.observation_space(params), "spaces", 0), dict):
            return spaces.Dict(self._shown(entries))
        space = _box(self, params)
        low, high = (self._shown(np.broadcast_to(x, space.shape)) for x in (space.low, space.high))
        return spaces.Box(low, high, low.shape, space.dtype)

    def _shown(self, obs: Any) -> Any:
        everything = list(obs) if isinstance(obs, dict) else list(range(obs.shape[-1]))
        for part in set(self.parts) - set(everything):
            raise unknown("part of the observation", part, map(str, everything))
        if not (kept := [x for x in everything if x not in self.parts]):
            raise InputError("Hide must leave some part of the observation.")
        if isinstance(obs, dict):
            return {name: obs[name] for name in kept}
        return jnp.stack([obs[..., i] for i in kept], -1)


@dataclasses.dataclass(frozen=True)
class WithoutVelocity(Hide):
    """A classic task that takes memory, under its own name."""

    @property
    def name(self) -> str:
        return self.env.name.replace("-", "NoVel-")


@dataclasses.dataclass(frozen=True)
class ImageWrapper(_ObservationWrapper):
    """Applies `convert` to each `[height, width, channels]` frame. Bytes stay bytes."""

    def convert(self, image: jax.Array) -> jax.Array:
        raise NotImplementedError

    def observation_space(self, params: Any) -> spaces.Box:
        space = _box(self, params)
        shape = jax.eval_shape(self._shown, jnp.zeros(space.shape)).shape
        return spaces.Box(np.min(space.low), np.max(space.high), shape, space.dtype)

    def _shown(self, image: jax.Array) -> jax.Array:
        if image.ndim != 3:
            raise InputError(
                f"{type(self).__name__} needs [height, width, channels] images, not {image.shape}."
            )
        result = self.convert(image.astype(jnp.float32))
        return result.round().astype(jnp.uint8) if image.dtype == jnp.uint8 else result


@dataclasses.dataclass(frozen=True)
class GreyScale(ImageWrapper):
    """RGB to one channel of luminance (ITU-R BT.601)."""

    def convert(self, image: jax.Array) -> jax.Array:
        if image.shape[-1] != 3:
            raise InputError(f"GreyScale needs 3 colour channels, not {image.shape[-1]}.")
        return (image * jnp.array([0.299, 0.587, 0.114])).sum(-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Resize(ImageWrapper):
    """Bilinear, antialiased resizing."""

    height: int = 84
    width: int = 84

    def convert(self, image: jax.Array) -> jax.Array:
        return jax.image.resize(image, (self.height, self.width, image.shape[-1]), "bilinear")


@dataclasses.dataclass(frozen=True)
class Crop(ImageWrapper):
    """Keep a rectangle."""

    top: int = 0
    left: int = 0
    height: int = 84
    width: int = 84

    def convert(self, image: jax.Array) -> jax.Array:
        cropped = image[self.top : self.top + self.height, self.left : self.left + self.width]
        if cropped.shape[:2] != (self.height, self.width):
            raise InputError(f"The crop reaches outside the {image.shape[:2]} image.")
        return cropped


# These leave observations as they are.
TRANSPARENT = (
    ActionRepeat,
    ClipReward,
    StickyActions,
    purerl.LogWrapper,
    purerl.StickyActionWrapper,
)


def dqn_2013(repeats: int = 4, crop_top: int = 18) -> list[Callable[[Any], Wrapper]]:
    """The preprocessing of Mnih et al. (2013), which gives 84x84x4 observations.

    Frames turn grey, shrink to 110x84 and lose all but 84 rows from `crop_top` on, which on Atari
    are the playing area. Actions repeat, four frames stack, and rewards become their sign.
    """
    return [
        functools.partial(ActionRepeat, repeats=repeats),
        GreyScale,
        functools.partial(Resize, height=110, width=84),
        functools.partial(Crop, top=crop_top),
        FrameStack,
        ClipReward,
    ]


def _box(wrapper: Wrapper, params: Any) -> spaces.Box:
    space = wrapper.env.observation_space(params)
    if not isinstance(space, spaces.Box) or not space.shape:
        raise InputError(f"{type(wrapper).__name__} needs array observations, not {space}.")
    return space
