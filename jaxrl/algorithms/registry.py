"""Which algorithms exist, and what the loops need from one."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from jaxrl.algorithms import BUILT_IN, VARIANTS
from jaxrl.blocks.configs import Config
from jaxrl.blocks.settings import field_types
from jaxrl.errors import InputError, unknown


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """An algorithm's pure functions, with the signatures that `jaxrl.dqn` shows.

    Attributes:
        value: Optional. The predicted return, which evaluation reports beside the real one.
        act_in_episode: Optional, where each episode of a batch has its own policy, as in `cem`.
    """

    name: str
    Config: type[Config]
    init: Callable[..., Any]
    act: Callable[..., Any]
    update: Callable[..., Any]
    value: Callable[..., Any] | None = None
    act_in_episode: Callable[..., Any] | None = None


_registered: dict[str, Algorithm] = {}


def register(algorithm: Algorithm) -> None:
    """Make an algorithm available to `make_train` and `train`, by its name or its config."""
    if not isinstance(algorithm, Algorithm) or not isinstance(algorithm.Config, type):
        raise InputError("register takes jaxrl.Algorithm(name, a Config class, init, act, update).")
    for other in _registered.values():
        same_name, same_config = other.name == algorithm.name, other.Config is algorithm.Config
        if (same_name and other.name in BUILT_IN) or (same_config and not same_name):
            raise InputError(
                f"{algorithm.name!r} clashes with {other.name!r}. "
                "Give your algorithm its own name and its own Config class."
            )
    if not algorithm.name.isidentifier() or algorithm.name in VARIANTS:
        raise InputError(f"Name your algorithm like a Python module, not {algorithm.name!r}.")
    _registered[algorithm.name] = algorithm


def names() -> list[str]:
    """The names of all registered algorithms, and of their variants."""
    return [*_registered, *VARIANTS]


def find(config: Config | str) -> Algorithm:
    """The algorithm with this name, or the one that this config belongs to."""
    if isinstance(config, str):
        name = VARIANTS.get(config, config.replace("-", "_"))
        if name not in _registered:
            raise unknown("algorithm", config, names())
        return _registered[name]
    by_config = {algorithm.Config: algorithm for algorithm in _registered.values()}
    for cls in type(config).__mro__:
        if cls in by_config:
            _refuse_unread_settings(type(config), cls)
            return by_config[cls]
    raise InputError(
        f"config must be an algorithm's name or its Config, such as dqn.Config(), not {config!r}. "
        "An algorithm of your own needs jaxrl.register first."
    )


def _refuse_unread_settings(cls: type[Config], known: type[Config]) -> None:
    """A subclass with new settings and no methods to read them has lost its own algorithm."""
    added = field_types(cls).keys() - field_types(known).keys()
    members = [
        (n, x) for own in cls.__mro__ if own not in known.__mro__ for n, x in vars(own).items()
    ]
    if added and not any(callable(x) or isinstance(x, property) for n, x in members if n[0] != "_"):
        raise InputError(
            f"{cls.__name__} would train as its base class, which ignores {', '.join(added)}. "
            "Call jaxrl.register for its algorithm first."
        )


for _name in BUILT_IN:
    _module = vars(importlib.import_module(f"jaxrl.algorithms.{_name}"))
    _parts = {f.name: _module[f.name] for f in dataclasses.fields(Algorithm) if f.name in _module}
    register(Algorithm(_name, **_parts))
