"""Clear errors for arguments in the wrong place."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from flax import struct

from jaxrl.core.settings import Settings
from jaxrl.core.spec import Spec
from jaxrl.errors import InputError


def explains_misuse[F: Callable[..., Any]](function: F) -> F:
    """If `function` fails on a key, config, state or ring of the wrong kind, say which it was.

    Arguments are looked at only after a failure, so anything with the right attributes still works.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except (AttributeError, TypeError, _MisplacedError) as error:
            given = dict(zip(signature.parameters, arguments, strict=False)) | named
            for name, parameter in signature.parameters.items():
                if name in given and (wanted := _wanted(parameter, given[name])):
                    order = ", ".join(
                        x
                        for x, p in signature.parameters.items()
                        if x != "self" and p.kind != p.KEYWORD_ONLY
                    )
                    raise _MisplacedError(
                        f"{name} must be {wanted}, not {_described(given[name])}. "
                        f"The order is {function.__name__}({order})."
                    ) from error
            raise

    return cast(F, call)


class _MisplacedError(InputError):
    """Its own class, so that the function which the user called has the last word."""


def _wanted(parameter: inspect.Parameter, value: Any) -> str | None:
    """What `value` should have been, if it is not that."""
    kind = parameter.annotation
    if parameter.name == "key" and not isinstance(value, jax.Array | np.ndarray):
        return "a random key, such as jax.random.key(0)"
    is_ours = isinstance(kind, type) and issubclass(kind, Settings | Spec | struct.PyTreeNode)
    return f"a {_short_name(kind)}" if is_ours and not isinstance(value, kind) else None


def _described(value: Any) -> str:
    if isinstance(value, type):
        return f"the class {_short_name(value)} itself"
    return "an array" if isinstance(value, jax.Array) else f"a {_short_name(type(value))}"


def _short_name(kind: type) -> str:
    module = kind.__module__.removesuffix(".ring").rpartition(".")[2]
    return f"{module}.{kind.__name__}" if kind.__module__.startswith("jaxrl.") else kind.__name__
