"""The other suites: which there are, and which adapter takes a name or an object.

Each module here has `names()`, `make(name, **arguments)` and `adapt(env)`, and imports its suite.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxrl.core.environment import Environment, Recipe
from jaxrl.core.waiting import waiting
from jaxrl.errors import InputError, unknown

# By the suite's name, which is also that of its extra.
PACKAGES = {
    "ale": "ale_py",
    "brax": "brax",
    "craftax": "craftax",
    "gymnasium": "gymnasium",
    "jumanji": "jumanji",
    "navix": "navix",
    "pgx": "pgx",
    "playground": "mujoco_playground",
    "xminigrid": "xminigrid",
}


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Values as the key of a cache, although they may hold lists."""

    text: str
    values: Any = dataclasses.field(compare=False)


def is_installed(suite: str) -> bool:
    """Without importing it, which can take seconds."""
    return importlib.util.find_spec(PACKAGES[suite]) is not None


def install_command(suite: str) -> str:
    """In a clone of this repository."""
    return f'pip install ".[{suite}]"'


def names(suite: str) -> list[str]:
    """A suite's tasks, as `suite/name`."""
    with _loading(suite, suite) as adapter:
        return [f"{suite}/{name}" for name in sorted(adapter.names())]


def make(name: str, arguments: Mapping[str, Any]) -> Environment:
    """The task called `suite/name`. Its suite's prefix and its version may be left out."""
    suite, _, own = name.partition("/")
    with _loading(suite, name) as adapter:
        known = adapter.names()
        meant = [x for x in known if _plain(own) in _short_forms(suite, x)]
        if own not in known and not (suite == "gymnasium" and ":" in own):  # a module to import
            if len(meant) != 1:
                raise unknown(f"{suite} task", own, meant or known)
            own = meant[0]
        try:
            made = _made.__wrapped__ if suite == "gymnasium" else _made  # its ids can be redefined
            task = made(adapter, own, Arguments(repr(sorted(arguments.items())), dict(arguments)))
        except (TypeError, KeyError, AttributeError) as error:
            if not any(argument in str(error) for argument in arguments):
                raise
            raise InputError(f"Cannot make {name} with {dict(arguments)}: {error}.") from error
    return task.replace(recipe=Recipe(env=f"{suite}/{own}", env_arguments=dict(arguments)))


def adapt(env: Any) -> Environment | None:
    """A suite's own object as a task, or None if it is of no suite."""
    first = env[0] if isinstance(env, tuple | list) and env else env
    packages = {kind.__module__.partition(".")[0] for kind in type(first).__mro__}
    suite = next((suite for suite in [*PACKAGES][::-1] if PACKAGES[suite] in packages), None)
    if suite in (None, "ale") and (suite or callable(env)):
        suite = "gymnasium"
    if suite is None:
        return None
    with _loading(suite, type(first).__name__) as adapter:
        if suite == "gymnasium":
            return adapter.adapt(env)
        parts = env if isinstance(env, tuple | list) else [env]
        return _adapted(adapter, Arguments(repr([*map(id, parts)]), env))


@functools.lru_cache(maxsize=32)  # programs are compiled for each object
def _made(adapter: Any, name: str, arguments: Arguments) -> Environment:
    with jax.core.eval_context():  # a kept object must not hold a caller's tracers
        return adapter.make(name, **arguments.values)


@functools.lru_cache(maxsize=32)
def _adapted(adapter: Any, env: Arguments) -> Environment:
    return adapter.adapt(env.values)


@contextlib.contextmanager
def _loading(suite: str, name: str) -> Iterator[Any]:
    if suite not in PACKAGES:
        raise unknown("suite", suite, PACKAGES)
    if not is_installed(suite):
        raise InputError(f"{name} needs an extra: {install_command(suite)}")
    # Several suites print as they load, which would spoil the output of --json.
    with waiting(f"Loading {name}"), contextlib.redirect_stdout(sys.stderr):
        yield importlib.import_module(f"{__name__}.{suite}")


def _plain(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def _short_forms(suite: str, name: str) -> set[str]:
    forms = {_plain(name), _plain(re.sub(r"-v\d+$", "", name))}
    return forms | {form.removeprefix(suite) for form in forms}
