"""Which algorithms exist."""

import dataclasses
import importlib

from jaxrl.algorithms import BUILT_IN, VARIANTS
from jaxrl.algorithms.parts.configs import Config
from jaxrl.algorithms.parts.contract import Algorithm
from jaxrl.core.settings import field_types
from jaxrl.errors import InputError, unknown

_registered: dict[str, Algorithm] = {}


def register(algorithm: Algorithm) -> None:
    """Make an algorithm available to `make_train` and `train`, by its name or its config.

    If its config extends another algorithm's, it has that one's presets and declarations.
    """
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
    parent = parent_of(algorithm)
    if parent is not None:  # what describes a state holds only for the same kind of state
        of_state = "count_updates", "runs_per_core", "first_memory", "remember"
        names = ["priority", *(of_state if parent.init is algorithm.init else ())]
        unset = {name: getattr(parent, name) for name in names if getattr(algorithm, name) is None}
        algorithm = dataclasses.replace(algorithm, **unset)
    _registered[algorithm.name] = algorithm


def parent_of(algorithm: Algorithm) -> Algorithm | None:
    """The algorithm whose config its own extends, unless it is built in."""
    by_config = {other.Config: other for other in _registered.values()}
    bases = () if algorithm.name in BUILT_IN else algorithm.Config.__mro__[1:]
    return next((by_config[base] for base in bases if base in by_config), None)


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
    register(importlib.import_module(f"jaxrl.algorithms.{_name}").ALGORITHM)
