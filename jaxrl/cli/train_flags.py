"""The flags of `jaxrl train` and `tune`, made from the config classes, and their document."""

import argparse
import dataclasses
import re
from typing import Any, Literal, get_args, get_origin

from jaxrl.algorithms import registry
from jaxrl.cli.parsing import Parser, add_reference_flag, add_report_flags
from jaxrl.core.settings import Settings, checked_number, field_types
from jaxrl.envs.suites import SUITES
from jaxrl.errors import InputError, unknown
from jaxrl.experiment import config_file
from jaxrl.experiment.config_file import Document
from jaxrl.networks import notation
from jaxrl.runtime.plan import Options


def parse(arguments: list[str], command: str = "train") -> tuple[Document, argparse.Namespace]:
    """The experiment, where flags override a config file, and the flags themselves."""
    parser = Parser(
        prog=f"jaxrl {command}",
        usage=f"jaxrl {command} ALGORITHM --env NAME [flags]",
        add_help=False,
    )
    parser.add_argument("--config", metavar="FILE", help="A TOML file, which flags override.")
    file = parser.parse_known_args(arguments)[0].config
    document = {} if file is None else config_file.read(file)
    if arguments and not arguments[0].startswith("-"):
        document["algorithm"], *arguments = arguments

    _add_experiment_flags(parser)
    if command == "tune":
        add = parser.add_argument_group("the search").add_argument
        add("--trials", metavar="N", help="How many settings to try (default: 64).")
        add("--batch", metavar="N", default="8", help="Trials that train at once (default: 8).")
        add(
            "--space",
            metavar="NAME=LOW:HIGH[:log]|A,B",
            action="append",
            default=[],
            help="A range or choices. Repeatable. By default the algorithm's own space.",
        )
    _add_fields(parser, "evaluation and logging", Options)
    name = document.get("algorithm")
    if name is not None:
        config = registry.find(notation.read({"algorithm": name})["algorithm"]).Config
        _add_fields(parser, f"{name} settings (a preset may change these defaults)", config)
    flags, rest = parser.parse_known_args(_with_negative_values(arguments))
    if name is None:
        raise InputError(f"Name an algorithm right after {command}: {', '.join(registry.names())}.")
    if rest and rest[0].startswith("--"):
        raise unknown("flag", rest[0].split("=")[0], re.findall(r"--[\w-]+", parser.format_help()))
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")

    given = {key: value for key, value in vars(flags).items() if value is not None}
    document |= {
        key: given[key] for key in ("env", "published_protocol", "start_from") if key in given
    }
    if isinstance(document.get("suite"), dict) and (flags.suite or flags.env):
        raise InputError(f"{file} has settings for each of its own tasks. Drop --suite or --env.")
    if flags.suite is not None:
        is_named = re.fullmatch("[a-z-]+", flags.suite)
        document["suite"] = flags.suite if is_named else [x.strip() for x in flags.suite.split(",")]
    for key, other in (("env", "suite"), ("suite", "env")):  # a flag replaces the file's choice
        if key in given and other not in given:
            document.pop(other, None)
    document["references"] = document.get("references", {}) | references(flags.reference)
    if command == "tune":
        document["space"] = document.get("space", {}) | {
            k: _domain(x) for k, x in _pairs("--space", flags.space)
        }
        document |= {"trials": notation.parse(flags.trials)} if flags.trials else {}
    elif document.keys() & {"space", "trials"}:
        raise InputError("space and trials are for jaxrl tune.")
    if flags.seeds is not None:
        document["seeds"] = checked_number("--seeds", notation.parse(flags.seeds), int, low=1)
    document |= _values(given, Options)
    tables = {
        "config": _values(given, config),
        "env_params": {k: notation.parse(x) for k, x in _pairs("--env-param", flags.env_param)},
        "env_arguments": {k: notation.parse(x) for k, x in _pairs("--env-arg", flags.env_arg)},
    }
    document |= {key: document.get(key, {}) | table for key, table in tables.items()}
    fixed = {*tables["config"], *(f"env.{name}" for name in tables["env_params"])}
    tasks = document.get("suite")
    for one in tasks.values() if isinstance(tasks, dict) else [document]:
        one["sweep"] = _sweep(one.get("sweep", {}), flags.sweep, fixed)
    if command == "tune":
        for name in fixed & dict(_pairs("--space", flags.space)).keys():
            raise InputError(f"{name} is both set and searched. Drop one of the two flags.")
        flags.fixed = fixed
    return document, flags


def references(items: list[str]) -> dict[str, Any]:
    """What `--reference` gave."""
    pairs = (item.rpartition("=") for item in items)
    return {name.strip(): [*map(notation.parse, _split(x))] for name, _, x in pairs}


def _domain(text: str) -> Any:
    if ":" not in text:
        return [*map(_value, _split(text))]
    low, high, *rest = map(notation.parse, text.split(":"))
    if rest not in ([], ["log"]):
        raise InputError(f"A range is LOW:HIGH or LOW:HIGH:log, not {text!r}.")
    return {"low": low, "high": high, "log": bool(rest)}


def _add_experiment_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("-h", "--help", action="help", help="Show this. Name an algorithm to see its settings.")
    add("--env", metavar="NAME", help="The environment. See: jaxrl list")
    add("--suite", metavar="NAME|A,B", help=f"{', '.join(SUITES)}, or several environments.")
    add_reference_flag(parser)
    add("--seeds", metavar="N", help="How many seeds (default: 1, or 4 for each trial).")
    add("--out", metavar="DIR", help="A new folder for the config, metrics and checkpoints.")
    add("--start-from", metavar="DIR", help="A run folder whose agents to fine-tune.")
    repeated: Any = {"action": "append", "default": []}
    add(
        "--sweep",
        metavar="NAME=A,B",
        help="An axis of a grid, or env.NAME. Repeatable.",
        **repeated,
    )
    add("--env-param", metavar="NAME=X", help="An environment parameter. Repeatable.", **repeated)
    add(
        "--env-arg",
        metavar="NAME=X",
        help="An argument of its constructor. Repeatable.",
        **repeated,
    )
    add(
        "--published-protocol",
        action=argparse.BooleanOptionalAction,
        help="MinAtar's paper's rules.",
    )
    add_report_flags(parser)


def _add_fields(parser: Parser, title: str, settings: type[Settings]) -> None:
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(settings):
        flag, doc = "--" + field.name.replace("_", "-"), field.metadata.get("doc", "")
        types = field_types(settings)[field.name]
        if field.default not in (None, (), dataclasses.MISSING):
            doc += f" Default: {notation.write(field.default)}."
        doc = doc.replace("%", "%%")
        if bool in types:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=doc)
        else:
            choices = get_args(types[0]) if get_origin(types[0]) is Literal else ()
            group.add_argument(flag, metavar="|".join(choices) or "X", help=doc)


def _with_negative_values(arguments: list[str]) -> list[str]:
    """argparse takes `-1e-3` for a flag, unless it is joined to its own."""
    joined: list[str] = []
    for argument in arguments:
        if joined and re.match(r"-[\d.]", argument):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def _values(given: dict[str, Any], settings: type[Settings]) -> dict[str, Any]:
    typed = {name: given[name] for name in field_types(settings) if name in given}
    return {name: _value(x) if isinstance(x, str) else x for name, x in typed.items()}


def _value(text: str) -> Any:
    """As a config file would hold it."""
    value = notation.parse(text)
    return "none" if value is None else value


def _pairs(flag: str, items: list[str]) -> list[tuple[str, str]]:
    pairs: list[tuple[str, str]] = []
    for item in items:
        name, equals, value = item.partition("=")
        name = name.strip().replace("-", "_")
        if not (name and equals and value.strip()):
            raise InputError(f"{flag} takes NAME=VALUE, not {item!r}.")
        if name in dict(pairs):
            raise InputError(f"{flag} names {name} twice. Give it once.")
        pairs.append((name, value))
    return pairs


def _sweep(from_file: Any, flags: list[str], fixed: set[str]) -> Any:
    """The file's sweep without the names that flags set, crossed with the axes that flags add."""
    axes = {name: [*map(_value, _split(values))] for name, values in _pairs("--sweep", flags)}
    for name in axes.keys() & fixed:
        raise InputError(f"{name} is both set and swept. Drop one of the two flags.")
    if isinstance(from_file, dict):
        return {name: x for name, x in from_file.items() if name not in fixed} | axes
    if not (axes or fixed) or not all(isinstance(setting, dict) for setting in from_file):
        return from_file
    settings: list[dict[str, Any]] = []
    for setting in from_file:
        rest = {name: x for name, x in setting.items() if name not in fixed | axes.keys()}
        settings += [] if rest in settings else [rest]
    for name, values in axes.items():
        settings = [{**setting, name: value} for setting in settings for value in values]
    return settings


def _split(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    if any(re.fullmatch(r"0\d\d", part) for part in parts[1:]):
        raise InputError(f"In --sweep, commas separate values, so {text} is unclear. Write 10_000.")
    return parts
