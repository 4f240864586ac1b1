"""An experiment as a document of plain values, which a TOML file or the command line supplies."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl import presets
from jaxrl.algorithms import BUILT_IN, registry
from jaxrl.core.environment import Environment
from jaxrl.core.settings import field_types, typed_float
from jaxrl.envs import suites
from jaxrl.envs.adapt import make_task, resolved
from jaxrl.envs.identity import parameters
from jaxrl.envs.make import make_env
from jaxrl.errors import InputError, unknown
from jaxrl.experiment.planning import make_plan, suite_plans
from jaxrl.networks import notation
from jaxrl.runtime.plan import Options, Plan
from jaxrl.storage import migrations

Document = dict[str, Any]

SUITE_WIDE = ("algorithm", "env", "references", "seeds", "space", "start_from", "suite", "trials")
MAX_BYTES = 64 * 2**20
TYPES: dict[str, Any] = {
    "algorithm": (str, "text"),
    "env": (str, "text"),
    "suite": (str | list | dict, "a name, a list of environments, or a table for each task"),
    "references": (dict, "a table of [random, reference] pairs"),
    "trials": (int | float, "a count"),
    "space": (dict, "a table"),
    "start_from": (str, "the path of a run folder"),
    "published_protocol": (bool, "true or false"),
    "seeds": (int | float | list, "a count or a list"),
    "config": (dict, "a table"),
    "env_params": (dict, "a table"),
    "env_arguments": (dict, "a table"),
    "sweep": (dict | list, "a table of lists, or a list of tables"),
}


def read(path: str | Path) -> Document:
    """A TOML file's document, with its top-level keys checked."""
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than a config file may be ({MAX_BYTES:,} bytes).")
        document = tomllib.loads(Path(path).read_text("utf-8-sig"), parse_float=typed_float)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply for a config file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    document = _checked(document, path)
    if not isinstance(tasks := document.get("suite"), dict):
        return document
    # Each task takes the file's other keys now, so that flags can override both.
    common = {key: document.pop(key) for key in [*document] if key not in SUITE_WIDE}
    for label, task in tasks.items():
        if not isinstance(task, dict):
            raise InputError(f"In {path}, suite must have a table for each task, such as {label}.")
        for key in task.keys() & {"start_from", "suite", "references", "trials", "space"}:
            raise InputError(f"In {path}, the task {label} cannot have {key}.")
        for key in (key for key in task.keys() & document.keys() if task[key] != document[key]):
            raise InputError(f"In {path}, {key} must be the same for the suite and for {label}.")
        tasks[label] = _overridden(common, _checked(task, f"{path}, for {label}"))
    return document


def _overridden(document: Document, changes: Document) -> Document:
    tables = changes.keys() & {"config", "env_params", "env_arguments"}
    return document | changes | {key: document.get(key, {}) | changes[key] for key in tables}


def _checked(document: Document, path: Any) -> Document:
    for key, value in document.items():
        if key in TYPES and not isinstance(value, TYPES[key][0]):
            raise InputError(f"In {path}, {key} must be {TYPES[key][1]}, not {value!r}.")
        if key not in TYPES and key not in field_types(Options):
            if any(key in field_types(registry.find(name).Config) for name in registry.names()):
                raise InputError(f"In {path}, {key} belongs under [config].")
            raise unknown(f"key in {path}:", key, [*TYPES, *field_types(Options)])
    if "sweep" in document:
        sweep = document["sweep"]
        document["sweep"] = [*map(_dotted, sweep)] if isinstance(sweep, list) else _dotted(sweep)
    return document


def to_plan(document: Document, env: Any = None, config: Any = None, sweep: Any = None) -> Plan:
    """The plan that a document describes. Python objects given here take the place of its own."""
    for key, given in (("algorithm", config), ("env", env)):
        if given is None and key not in document:
            raise InputError(f"Name the {key}, as in: jaxrl train dqn --env CartPole-v1")
    options = notation.read({key: x for key, x in document.items() if key not in TYPES})
    env = resolved(to_env(document) if env is None else env)
    chosen = config.config if isinstance(config, presets.Preset) else config
    settings = registry.find(document["algorithm"] if config is None else chosen).Config
    if config is None:
        changes = notation.read(document.get("config", {}), settings)
        for key in changes.keys() & {*TYPES, *field_types(Options)}:
            raise InputError(f"{key} belongs at the top of the file, above [config].")
        changes = migrations.with_later_settings(document["algorithm"], settings, changes)
        config = presets.preset(document["algorithm"], env, options.get("steps"), **changes)
    if sweep is None and "sweep" in document:
        sweep = _read_sweep(document["sweep"], settings)
    return make_plan(env, config, document.get("seeds", 1), sweep, **options)


def to_env(document: Document) -> Any:
    """The environment that a document names."""
    arguments = notation.read(document.get("env_arguments", {}))
    if arguments.keys() & {"name", "params", "wrappers", "published_protocol"}:
        raise InputError("env_arguments holds only arguments of the environment's constructor.")
    return make_env(
        notation.read({"env": document["env"]})["env"],
        notation.read(document.get("env_params", {})),
        published_protocol=document.get("published_protocol", False),
        **arguments,
    )


def to_plans(document: Document) -> dict[str, Plan]:
    """The plan of each task of a document's `suite`. Its other keys apply to them all."""
    common, suite = {key: x for key, x in document.items() if key != "suite"}, document["suite"]
    for key in common.keys() & {"env", "start_from"}:
        raise InputError(f"A suite cannot have {key} too.")
    if isinstance(suite, str):
        suite = {label: env.recipe for label, env in suites.named(suite).items()}
    elif isinstance(suite, list):
        if len({*map(str, suite)}) < len(suite):
            raise InputError("suite names an environment twice.")
        suite = {str(name): {"env": name} for name in suite}
    if not suite:
        raise InputError("suite must name a suite, list environments, or have a table for each.")
    return suite_plans(suite, lambda task: to_plan(_overridden(task, common)))


def from_plan(plan: Plan) -> Document:
    """A document that spells everything out, so that changed presets cannot change its meaning."""
    setup = plan.setups[0]
    name = setup.algorithm.name
    built_in = name in BUILT_IN and type(plan.config) is setup.algorithm.Config
    document = {
        "algorithm": name if built_in else notation.CUSTOM + name,
        **(getattr(plan.env, "recipe", None) or _custom_env(make_task(plan.env))),
        "seeds": len(plan.seeds) if plan.seeds == [*range(len(plan.seeds))] else plan.seeds,
        **_fields(plan.options),
        "config": _fields(plan.config),
        "sweep": plan.settings if plan.settings != [{}] else {},
    }
    return {key: x for key, x in notation.write(document).items() if x != {}}


def _custom_env(task: Environment) -> Document:
    """Not enough to make the environment again, but enough to notice a different one."""
    return {
        "env": notation.CUSTOM + task.name,
        "env_arguments": {"classes": [type(layer).__name__ for layer in task.layers[::-1]]},
        "env_params": parameters(task.params),
    }


def _fields(settings: Any) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}


def _dotted(table: Any) -> Any:
    """TOML reads an unquoted `env.gravity` as a table inside a table."""
    if not isinstance(table, Mapping) or not isinstance(table.get("env"), Mapping):
        return table
    nested = {f"env.{name}": value for name, value in table["env"].items()}
    return {**{name: value for name, value in table.items() if name != "env"}, **nested}


def _read_sweep(sweep: Any, settings: Any) -> Any:
    if isinstance(sweep, list):
        return [notation.read(x, settings) if isinstance(x, Mapping) else x for x in sweep]
    return {
        name: [notation.read({name: x}, settings)[name] for x in values]
        if isinstance(values, list)
        else values
        for name, values in sweep.items()
    }
