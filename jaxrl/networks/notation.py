"""Settings as the plain values that config files, presets and the command line hold."""

import ast
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, get_args

import jax
import numpy as np

from jaxrl.core.settings import Settings, field_types, typed_float
from jaxrl.errors import InputError, unknown
from jaxrl.networks.features import Aggregation, Fourier, Table, TileCoding
from jaxrl.networks.recurrent import Recurrent
from jaxrl.networks.torsos import MLP, ConvNet

NETWORKS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (MLP, ConvNet, Table, Aggregation, Recurrent, TileCoding, Fourier)
}
CUSTOM = "custom:"  # starts the name of an object that only Python code can supply
WORDS = {"none": None, "true": True, "false": False}
MAX_TEXT = 1_000  # characters in one typed value


def parse(text: str) -> Any:
    """A typed value: a number, `true`, `false`, `none` or a list. Anything else stays text."""
    text = text.strip()
    if len(text) > MAX_TEXT:
        raise InputError(f"A value has at most {MAX_TEXT} characters: {text[:40]}...")
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    for convert in (int, typed_float, ast.literal_eval):
        try:
            value = convert(text)
        except (ValueError, SyntaxError, TypeError):
            continue
        return text if isinstance(value, tuple) and not text.startswith("(") else value
    return text


def read(values: Mapping[str, Any], settings: type[Settings] | None = None) -> dict[str, Any]:
    """Plain values as a config takes them.

    TOML has no null, so `"none"` stands for it, unless `settings` has that word as a choice.
    """
    types = field_types(settings) if settings else {}

    def convert(name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.startswith(CUSTOM):
            raise InputError(f"{name} is a Python object ({value}), which a file cannot hold.")
        if value == "none" and not any(value in get_args(x) for x in types.get(name, ())):
            return None
        return _read_network(value) if name.endswith("network") else value

    return {name: convert(name, value) for name, value in values.items()}


def write(value: Any) -> Any:
    """A setting, or a mapping or list of them, as plain values that `read` turns back."""
    if value is None:
        return "none"
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {name: write(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return [write(item) for item in value]
    name = getattr(value, "__name__", type(value).__name__)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return CUSTOM + name
    # A custom module's fields are spelt out too, so that reopening can tell it from another.
    built_in = type(value) in NETWORKS.values() and not getattr(value, "index", None)
    if isinstance(value, Recurrent):
        each = {
            key: write(x) if not isinstance(x, str) else f'"{x}"'
            for key, x in vars(value).items()
            if x is not None
        }
        text = f"Recurrent({', '.join(f'{key}={x}' for key, x in each.items())})"
        return CUSTOM + text if CUSTOM in text else text
    fields = [f.name for f in dataclasses.fields(value) if f.name not in ("parent", "name")]
    arguments = {key: x for key in fields if (x := getattr(value, key)) is not None}
    text = ", ".join(f"{key}={x if built_in else write(x)!r}" for key, x in arguments.items())
    return f"{'' if built_in else CUSTOM}{name}({text})".replace("'", '"')


def _read_network(text: str) -> Any:
    """`MLP((64, 64), layer_norm=true)` and the like. Nothing in the text is executed."""
    example = f'network must look like "MLP((64, 64), layer_norm=true)", not {text[:80]!r}.'
    call = re.fullmatch(r"\s*(\w+)\s*(\(.*\))?\s*", text, re.DOTALL)
    if not call or len(text) > MAX_TEXT:
        raise InputError(example)
    if call[1] not in NETWORKS:
        raise unknown("network", call[1], NETWORKS)
    source = " ".join((call[1] + (call[2] or "()")).split())

    def literal(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return [*map(literal, node.elts)]
        if isinstance(node, ast.Call) or (isinstance(node, ast.Name) and node.id in NETWORKS):
            return _read_network(source[node.col_offset : node.end_col_offset])
        if isinstance(node, ast.Constant) and isinstance(node.value, float):
            return parse(source[node.col_offset : node.end_col_offset])
        return parse(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)

    try:
        node: Any = ast.parse(source, mode="eval").body
        keywords = {keyword.arg: literal(keyword.value) for keyword in node.keywords}
        return NETWORKS[call[1]](*map(literal, node.args), **keywords)
    except InputError:
        raise
    except (SyntaxError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{example} ({error})") from None
