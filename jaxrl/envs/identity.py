"""What tells one task from another, as plain values that a run folder can hold."""

import dataclasses
import dis
import functools
import inspect
import zlib
from types import FunctionType
from typing import Any

import jax
import numpy as np

from jaxrl.core.environment import Environment

DEPTH = 4  # of objects within objects
PLAIN = (bool, int, float, str, tuple, np.generic, np.ndarray, jax.Array)


def identity(task: Environment) -> dict[str, Any]:
    """The environment, then its wrappers, with their arguments; and its parameters."""
    each = task.layers
    fields = dataclasses.fields(task.params) if dataclasses.is_dataclass(task.params) else ()
    static = [field.name for field in fields if not field.metadata.get("pytree_node", True)]
    params = parameters(task.params) | {
        x: described(getattr(task.params, x), DEPTH) for x in static
    }
    return {"layers": [described(x, DEPTH, each) for x in each], "params": params}


def parameters(params: Any) -> dict[str, Any]:
    """An environment's parameters by their dotted names."""
    named = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="."): _brief(x) for path, x in named}


def _brief(array: Any) -> Any:
    array = np.asarray(array)
    return array.tolist() if array.size < 100 else f"crc32 {zlib.crc32(array.tobytes())}"


def described(value: Any, depth: int = DEPTH, known: Any = ()) -> str:
    """Text without addresses, so that it is the same in another process."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype != object:
        return str(_brief(value))
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, functools.partial) and depth:
        return described([value.func, value.args, value.keywords], depth)
    if inspect.isfunction(value) and value.__closure__ and depth:
        held = inspect.getclosurevars(value).nonlocals.items()
        return value.__name__ + described([x for _, x in held if isinstance(x, PLAIN)], depth)
    if inspect.isroutine(value) or isinstance(value, type) or not depth:
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list | tuple):
        return f"[{', '.join(described(x, depth - 1) for x in value)}]"
    items = value.items() if isinstance(value, dict) else _arguments(value).items()
    own = [(name, x) for name, x in items if not any(x is layer for layer in known)]
    listed = ", ".join(f"{name}={described(x, depth - 1)}" for name, x in own)
    return type(value).__name__ + (f"({listed})" if listed else "")


def _arguments(thing: Any) -> dict[str, Any]:
    """The attributes that only its constructor sets. Others may change as it is used."""
    held = getattr(thing, "__dict__", {})
    if dataclasses.is_dataclass(thing):
        return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    if type(thing).__module__.startswith("gymnax."):  # these keep only what derives from them
        return held
    names = inspect.signature(type(thing).__init__).parameters
    methods = inspect.getmembers(type(thing), inspect.isfunction)
    steps = (x for name, f in methods if name != "__init__" for x in dis.get_instructions(f))
    changing = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {
        name.lstrip("_"): x
        for name, x in held.items()
        if name not in changing
        and (name.lstrip("_") in names or isinstance(x, (*PLAIN, FunctionType)))
    }
