"""What tells one task from another, as plain values that a run folder can hold."""

import dataclasses
import inspect
import zlib
from typing import Any

import jax
import numpy as np

from jaxrl.envs.task import Task
from jaxrl.envs.wrappers import layers

DEPTH = 4  # of objects within objects


def identity(task: Task) -> dict[str, Any]:
    """The environment, then its wrappers, with their arguments; and its parameters."""
    each = layers(task.env)[::-1]
    return {"layers": [_described(x, DEPTH, each) for x in each], "params": parameters(task.params)}


def parameters(params: Any) -> dict[str, Any]:
    """An environment's parameters by their dotted names."""
    named = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="."): _brief(x) for path, x in named}


def _brief(array: Any) -> Any:
    array = np.asarray(array)
    return array.tolist() if array.size < 100 else f"crc32 {zlib.crc32(array.tobytes())}"


def _described(value: Any, depth: int, known: Any = ()) -> str:
    """Text without addresses, so that it is the same in another process."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype != object:
        return str(_brief(value))
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if inspect.isroutine(value) or isinstance(value, type) or not depth:
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_described(x, depth - 1) for x in value)}]"
    items = value.items() if isinstance(value, dict) else _arguments(value).items()
    own = [(name, x) for name, x in items if not any(x is layer for layer in known)]
    listed = ", ".join(f"{name}={_described(x, depth - 1)}" for name, x in own)
    return type(value).__name__ + (f"({listed})" if listed else "")


def _arguments(thing: Any) -> dict[str, Any]:
    """The attributes that its constructor's arguments left. Others may change as it is used."""
    held = getattr(thing, "__dict__", {})
    if dataclasses.is_dataclass(thing):
        return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    if type(thing).__module__.startswith("gymnax."):  # these keep only what derives from them
        return held
    names = inspect.signature(type(thing).__init__).parameters
    return {name.lstrip("_"): x for name, x in held.items() if name.lstrip("_") in names}
