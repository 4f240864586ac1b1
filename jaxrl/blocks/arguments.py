"""Clear errors for arguments in the wrong place."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from flax import struct

from jaxrl.blocks.settings import Settings
from jaxrl.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])


def explains_misuse(function: F) -> F:
    """If `function` fails on a config, state or ring of the wrong class, say which it was.

    Classes are looked at only after a failure, so anything with the right attributes still works.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except (AttributeError, TypeError) as error:
            for name, value in signature.bind(*arguments, **named).arguments.items():
                kind = signature.parameters[name].annotation
                is_ours = isinstance(kind, type) and issubclass(kind, Settings | struct.PyTreeNode)
                if is_ours and not isinstance(value, kind):
                    raise InputError(
                        f"{name} must be a {_short_name(kind)}, not a {_short_name(type(value))}. "
                        f"The order is {function.__name__}({', '.join(signature.parameters)})."
                    ) from error
            raise

    return cast(F, call)


def _short_name(kind: type) -> str:
    module = kind.__module__.rpartition(".")[2]
    return f"{module}.{kind.__name__}" if kind.__module__.startswith("jaxrl.") else kind.__name__
