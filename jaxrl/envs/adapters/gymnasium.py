"""Gymnasium: a registered id, a function that makes environments, or one of them."""

import contextlib
import dataclasses
import inspect
from typing import Any

import gymnasium
import jax
import numpy as np

from jaxrl.core.masks import fitting_actions
from jaxrl.core.spaces import Box
from jaxrl.core.spec import Spec
from jaxrl.envs import declared
from jaxrl.envs.host.bridge import Hosted, Source
from jaxrl.envs.host.simulators import Maker, nested, simulator
from jaxrl.errors import InputError

LARGE_SIDE = 32  # no image has so many channels


@dataclasses.dataclass(frozen=True)
class _Made:
    """Equal ones share compiled programs. A spec reaches a worker that lacks its registration."""

    spec: Any = dataclasses.field(hash=False)

    def __call__(self) -> Any:
        return gymnasium.make(self.spec)


@dataclasses.dataclass(frozen=True)
class _Lent:
    env: Any

    def __call__(self) -> Any:
        return self.env


def names() -> list[str]:
    return list(gymnasium.registry)


def make(name: str, **arguments: Any) -> Hosted:
    try:
        with gymnasium.make(name, disable_env_checker=True, **arguments) as env:
            spec, can_render = env.spec, "rgb_array" in env.metadata.get("render_modes", ())
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        hint = 'For Box2D and MuJoCo tasks: pip install ".[gymnasium]"'
        raise InputError(f"Cannot make {name}: {error}. {hint}") from error
    except gymnasium.error.Error as error:
        raise InputError(f"Cannot make {name}: {error}") from error
    assert spec is not None
    rendering = dataclasses.replace(spec, kwargs=spec.kwargs | {"render_mode": "rgb_array"})
    drawn = Maker(_Made(rendering)) if can_render else None
    return hosted(Maker(_Made(spec)), f"gymnasium/{spec.id}", [arguments], drawn=drawn)


def adapt(env: Any) -> Hosted:
    if isinstance(env, tuple | list):
        raise InputError("Give a Gymnasium environment alone, without parameters.")
    if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return hosted(Maker(_Lent(env), is_lent=True))
    wanted = inspect.signature(env).parameters.values()
    takes_count = any(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in wanted)
    return hosted(Maker(env, takes_count), layers=[env])


def hosted(maker: Maker, name: str = "", layers: Any = (), **more: Any) -> Hosted:
    """The task that `maker` makes, after a look at one of its environments."""
    with contextlib.closing(simulator(maker, 1)) as probe:
        env = probe.envs[0]
        if probe.is_vector:
            probe.reset(np.arange(probe.count))  # which refuses one that cannot work
        is_wrapped = probe.is_vector and hasattr(env.unwrapped, "get_attr")
        spec = env.unwrapped.get_attr("spec")[0] if is_wrapped else env.spec
        shapes = nested(probe.obs_space, _shape)
        obs = jax.tree.map(_with_layout, declared.observation_space(probe.obs_space, shapes, False))
        action = fitting_actions(obs, declared.action_space(probe.action_space))
    name = name or (f"gymnasium/{spec.id}" if spec else type(env.unwrapped).__name__)
    is_fixed = maker.is_lent or (probe.is_vector and not maker.takes_count)
    facts = {
        "time_limit": spec and spec.max_episode_steps,
        "lanes": probe.count if is_fixed else None,
    }
    kinds = type(env).__name__ if probe.is_vector else str(env)
    source = Source(name, maker, (name, kinds, *layers), **facts | more)
    return Hosted(None, Spec(obs, action), source)


def _shape(space: Any) -> jax.ShapeDtypeStruct:
    if space.shape is None or space.dtype is None:
        raise InputError(f"Observations must be arrays, or dicts or tuples of them, not {space}.")
    return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(space.dtype))


def _with_layout(space: Any) -> Any:
    """Stacked frames and PyTorch's images put their channels first."""
    if len(space.shape) not in (3, 4):
        return space
    first, *sides = space.shape[:3]
    is_first = first < min(sides) and (sides[0] == sides[1] or min(sides) >= LARGE_SIDE)
    return Box(space.low, space.high, space.shape, space.dtype, channels_first=is_first)
