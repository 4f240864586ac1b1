"""Immutable, validated settings that are pytrees: the base of every `Config`."""

import copy
import dataclasses
import functools
import inspect
import math
import numbers
import re
import typing
from collections.abc import Iterable
from typing import Any, Literal, Self, dataclass_transform

import jax
import numpy as np

from jaxrl.errors import InputError, unknown

MAX_COUNT = 2**31 - 1  # counters are int32 on the device
FLAGS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


def setting(
    default: Any = dataclasses.MISSING,
    *,
    doc: str,
    low: float | None = None,
    high: float | None = None,
    static: bool = False,
    duration: bool = False,
    structural: bool = False,
) -> Any:
    """Declare a field with its help text and its inclusive range.

    A number is a pytree leaf, so it can be traced and swept without compiling again, unless it is
    `static` because it sets a size or a loop's structure. Any other field is static. A `duration`
    is a schedule's length in environment steps, which a preset stretches to fit a longer run.
    `structural` marks a setting that gives a state's weights their meaning, and so cannot change.
    """
    flags = {"static": static, "duration": duration, "structural": structural}
    return dataclasses.field(
        default=default, metadata={"doc": doc, "low": low, "high": high, **flags}
    )


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """Subclasses become frozen dataclasses and pytrees, checked whenever they are built."""

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        _follow_overrides(cls)
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        _register_pytree(cls)

    def __new__(cls, *positional: Any, **values: Any) -> Self:
        if positional:
            raise InputError(f"Give settings by name, as in gamma=0.99, not as {positional[0]!r}.")
        for name in values:
            if name not in field_types(cls):
                raise unknown("setting", name, field_types(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _checked(field, field_types(type(self))[field.name], getattr(self, field.name))
            object.__setattr__(self, field.name, value)
        self.validate()

    def validate(self) -> None:
        """Raise `InputError` if fields contradict each other. Overrides call `super()`."""

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)


def field_types(cls: type[Settings]) -> dict[str, tuple[Any, ...]]:
    """For each field, the alternatives in its annotation."""
    return _field_types(typing.cast(Any, cls))


@functools.cache
def _field_types(cls: Any) -> dict[str, tuple[Any, ...]]:
    hints = typing.get_type_hints(cls)

    def alternatives(hint: Any) -> tuple[Any, ...]:
        is_union = typing.get_origin(hint) in (typing.Union, type(int | None))
        return typing.get_args(hint) if is_union else (hint,)

    return {field.name: alternatives(hints[field.name]) for field in dataclasses.fields(cls)}


def is_traced(value: Any) -> bool:
    """Whether `value` is unknown until the program runs, and so cannot be validated."""
    return isinstance(value, jax.core.Tracer)


class Dotted(float):
    """A number typed like 100.000, whose dot may be a decimal point or may group thousands."""


def typed_float(text: str) -> float:
    """`float(text)`, which remembers whether it is `Dotted`."""
    return Dotted(text) if re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", text) else float(text)


def checked_flag(name: str, value: Any) -> bool:
    """`value` as a `bool`. Words count by their meaning, whereas Python takes any for true."""
    word = str(value.item() if isinstance(value, jax.Array) else value).strip().lower()
    if word not in FLAGS:
        raise InputError(f"{name} must be true or false, not {value!r}.")
    return FLAGS[word]


def checked_number(
    name: str, value: Any, kind: type, low: float | None = None, high: float | None = None
) -> Any:
    """`value` as a Python `int` or `float` within its range. `1e5` counts as a whole number."""
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    if kind is int and isinstance(value, Dotted):
        meant = f"{round(value * 1000)}" + (f" or {int(value)}" if value == int(value) else "")
        raise InputError(
            f"{name} must be a whole number, and {value:.3f} is unclear. Write {meant}."
        )
    wanted = "a whole number" if kind is int else "a finite number"
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not abs(value) < math.inf or (kind is int and value != int(value)):
        raise InputError(f"{name} must be {wanted}, not {value!r}.")
    if low is not None and high is not None and not low <= value <= high:
        raise InputError(f"{name} must be between {low} and {high}, not {value!r}.")
    if low is not None and value < low:
        raise InputError(f"{name} must be at least {low}, not {value!r}.")
    largest = high or (MAX_COUNT if kind is int else float(np.finfo(np.float32).max))
    if abs(value) > largest:
        raise InputError(f"{name} must be at most {largest:,}, not {value!r}.")
    return kind(value)


def _follow_overrides(cls: type[Settings]) -> None:
    """Make overrides of inherited fields do what they seem to, where dataclasses would not."""
    bases = [base for base in cls.__mro__[:0:-1] if "__dataclass_fields__" in vars(base)]
    taken = {name: x for base in bases for name, x in vars(base)["__dataclass_fields__"].items()}
    owners = {name: base for base in bases for name in inspect.get_annotations(base)}
    for name, owner in owners.items():
        inherited = vars(owner)["__dataclass_fields__"][name]
        field, own = copy.copy(inherited), vars(cls).get(name, dataclasses.MISSING)
        if isinstance(own, dataclasses.Field):
            continue
        if own is not dataclasses.MISSING:  # a new default keeps the field's range and flags
            field.default = own
        elif inherited is taken[name]:  # or else a later base's override would lose to the first
            continue
        cls.__annotations__ = {name: field.type, **inspect.get_annotations(cls)}
        setattr(cls, name, field)


def _is_leaf(field: dataclasses.Field[Any], types: tuple[Any, ...]) -> bool:
    return (int in types or float in types) and not field.metadata.get("static")


def _checked(field: dataclasses.Field[Any], types: tuple[Any, ...], value: Any) -> Any:
    name, low, high = field.name, field.metadata.get("low"), field.metadata.get("high")
    if value is None and type(None) in types:
        return None
    if int in types or float in types:
        kind = float if float in types else int
        if not isinstance(value, jax.Array | np.ndarray) or not (is_traced(value) or value.ndim):
            return checked_number(name, value, kind, low, high)
        if not _is_leaf(field, types):
            raise InputError(f"{name} sets a size or a loop's structure: give one plain number.")
        if not is_traced(value):  # a value for each run of the user's vmap
            for element in np.ravel(value).tolist():
                checked_number(name, element, kind, low, high)
        return value
    if bool in types:
        if not isinstance(value, bool | np.bool_):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return bool(value)
    if types[0] == tuple[str, ...]:
        texts = value.split(",") if isinstance(value, str) else value
        if not isinstance(texts, list | tuple) or not all(isinstance(x, str) for x in texts):
            raise InputError(f"{name} must be a list of names, not {value!r}.")
        return tuple(filter(None, map(str.strip, texts)))
    if typing.get_origin(types[0]) is tuple:
        if isinstance(value, str) or not np.iterable(value):
            raise InputError(f"{name} must be a list of numbers, not {value!r}.")
        return tuple(checked_number(name, x, typing.get_args(types[0])[0]) for x in value)
    if typing.get_origin(types[0]) is Literal and (isinstance(value, str) or len(types) == 1):
        if value not in typing.get_args(types[0]):
            raise unknown(name, value, typing.get_args(types[0]))
    elif (
        Any not in types
        and all(type(kind) is type for kind in types)
        and not isinstance(value, types)
    ):
        wanted = " or ".join(kind.__name__ for kind in types if kind is not type(None))
        raise InputError(f"{name} must be a {wanted}, not {value!r}.")
    return value


def _register_pytree(cls: type[Settings]) -> None:
    types = field_types(cls)
    leaves = [f.name for f in dataclasses.fields(cls) if _is_leaf(f, types[f.name])]
    statics = [name for name in types if name not in leaves]

    def flatten(settings: Settings) -> tuple[list[Any], tuple[Any, ...]]:
        keyed = [(jax.tree_util.GetAttrKey(name), getattr(settings, name)) for name in leaves]
        return keyed, tuple(getattr(settings, name) for name in statics)

    def unflatten(static_values: tuple[Any, ...], leaf_values: Iterable[Any]) -> Settings:
        # JAX rebuilds pytrees around placeholders, such as vmap's axes, which must not be checked.
        settings = object.__new__(cls)
        vars(settings).update(zip(leaves + statics, (*leaf_values, *static_values), strict=True))
        return settings

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
