"""Gymnasium: a registered id, a function that makes environments, or one of them."""

import contextlib
import dataclasses
import inspect
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from jaxrl.core.masks import fitting_actions
from jaxrl.core.spaces import Box
from jaxrl.core.spec import Spec
from jaxrl.envs import declared
from jaxrl.envs.host.bridge import Hosted, Source
from jaxrl.envs.host.simulators import Maker, Vector, layers, nested, simulator
from jaxrl.envs.identity import PLAIN, described
from jaxrl.errors import InputError

LARGE_SIDE = 32  # no image has so many channels
NORMALIZERS = {"NormalizeObservation": "normalize_obs", "NormalizeReward": "normalize_rewards"}


@dataclasses.dataclass(frozen=True)
class _Made:
    """Equal ones share compiled programs. A spec reaches a worker that lacks its registration."""

    spec: Any = dataclasses.field(compare=False)
    identity: Any

    def __call__(self) -> Any:
        return gymnasium.make(self.spec)


@dataclasses.dataclass(frozen=True)
class _Lent:
    env: Any

    def __call__(self) -> Any:
        return self.env


def _maker(spec: Any) -> Maker:
    spec = _portable(spec)
    return Maker(_Made(spec, (spec.entry_point, repr(spec), described(spec.kwargs))))


def _portable(spec: Any) -> Any:
    """A worker's `__main__` is not the user's script."""
    if str(spec.entry_point).startswith("__main__:"):
        return dataclasses.replace(spec, entry_point=load_env_creator(spec.entry_point))
    return spec


def names() -> list[str]:
    return list(gymnasium.registry)


def make(name: str, **arguments: Any) -> Hosted:
    try:
        with gymnasium.make(name, disable_env_checker=True, **arguments) as env:
            spec, can_render = env.spec, "rgb_array" in env.metadata.get("render_modes", ())
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        hint = 'For MuJoCo tasks: pip install ".[gymnasium]". For Box2D ones: ".[box2d]"'
        raise InputError(f"Cannot make {name}: {error}. {hint}") from error
    except gymnasium.error.Error as error:
        raise InputError(f"Cannot make {name}: {error}") from error
    assert spec is not None
    rendering = dataclasses.replace(spec, kwargs=spec.kwargs | {"render_mode": "rgb_array"})
    drawn = _maker(rendering) if can_render else None
    return hosted(_maker(spec), f"gymnasium/{spec.id}", [arguments], drawn=drawn)


def adapt(env: Any) -> Hosted:
    if isinstance(env, tuple | list):
        raise InputError("Give a Gymnasium environment alone, without parameters.")
    if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return hosted(Maker(_Lent(env), is_lent=True))
    wanted = inspect.signature(env).parameters.values()
    takes_count = any(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in wanted)
    return hosted(Maker(env, takes_count), about=[env])


def hosted(
    maker: Maker, name: str = "", about: Any = (), is_stacked: bool = False, **more: Any
) -> Hosted:
    """The task that `maker` makes, after a look at one of its environments."""
    with contextlib.closing(simulator(maker, 1)) as probe:
        env = probe.envs[0]
        each = layers(env) + (
            layers(env.unwrapped.envs[0]) if isinstance(env.unwrapped, SyncVectorEnv) else []
        )
        _refuse_misleading(probe, each)
        spec = (
            env.unwrapped.get_attr("spec")[0]
            if isinstance(env.unwrapped, AsyncVectorEnv)
            else each[-1].spec
        )
        shapes = nested(probe.obs_space, _shape)
        obs = jax.tree.map(_with_layout, declared.observation_space(probe.obs_space, shapes, False))
        if is_stacked or _is_stacked(each):
            obs = jax.tree.map(_as_stack, obs)
        action = fitting_actions(obs, declared.action_space(probe.action_space))
    name = name or (f"gymnasium/{spec.id}" if spec else type(env.unwrapped).__name__)
    is_fixed = maker.is_lent or (probe.is_vector and not maker.takes_count)
    limits = [x._max_episode_steps for x in each if isinstance(x, gymnasium.wrappers.TimeLimit)]
    limit = min(limits, default=spec and spec.max_episode_steps)
    facts: Any = {"time_limit": limit, "lanes": probe.count if is_fixed else None}
    known = (
        [_portable(gymnasium.registry[spec.id])] if spec and spec.id in gymnasium.registry else []
    )
    maker = dataclasses.replace(maker, registered=tuple(known))
    kinds = [{type(x).__name__: _arguments(x)} for x in each]
    source = Source(
        name, maker, (name, *kinds, spec and spec.kwargs, limit, *about), **facts | more
    )
    return Hosted(None, Spec(obs, action), source)


def _arguments(layer: Any) -> dict[str, Any]:
    """Those of its constructor that it keeps under their own names."""
    names = inspect.signature(type(layer).__init__).parameters.keys() - {"render_mode", "spec"}
    held = {name.lstrip("_"): x for name, x in vars(layer).items() if isinstance(x, PLAIN)}
    return {name: described(held[name]) for name in sorted(names & held.keys())}


def _refuse_misleading(probe: Any, each: list[Any]) -> None:
    for layer in each:
        if setting := NORMALIZERS.get(type(layer).__name__):
            raise InputError(
                f"{type(layer).__name__} keeps statistics that evaluation and saved policies would "
                f"lack. Leave it out, and set {setting} in the config."
            )
    if not probe.is_vector:
        return
    first, (env,) = probe.reset(np.arange(probe.count)).obs, probe.envs
    packages = {type(x).__module__.partition(".")[0] for x in layers(env)[:-1]}
    if probe.mode == AutoresetMode.SAME_STEP and packages - {"gymnasium", "jaxrl"}:
        bare = Vector([env.unwrapped], True, ()).reset(np.arange(probe.count)).obs
        if len(first) != len(bare) or not all(map(np.array_equal, first, bare)):
            raise InputError(
                "A vector wrapper changes observations, and may leave info['final_obs'] as it was. "
                "Wrap each environment instead."
            )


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


def _is_stacked(each: list[Any]) -> bool:
    """Whether the last wrapper to change observations stacks frames."""
    stack = gymnasium.wrappers.FrameStackObservation
    changing = stack, gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper
    return isinstance(next((x for x in each if isinstance(x, changing)), None), stack)


def _as_stack(space: Any) -> Any:
    is_image = isinstance(space, Box) and space.channels_first
    return dataclasses.replace(space, frames=space.shape[0]) if is_image else space
