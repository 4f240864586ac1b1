"""From a plan to the manifest that describes it, and back."""

import dataclasses
import json
import uuid
from collections.abc import Iterator
from typing import Any

from jaxrl.algorithms import registry
from jaxrl.envs.adapt import make_task
from jaxrl.envs.identity import identity
from jaxrl.errors import InputError
from jaxrl.experiment import config_file
from jaxrl.networks import notation
from jaxrl.runtime.plan import Plan
from jaxrl.storage import migrations
from jaxrl.storage.folder import FORMAT, machine


def describe(plan: Plan) -> dict[str, Any]:
    """A new experiment's manifest. `waves` gains each group's entry once it has been placed."""
    return {
        "format": FORMAT,
        "first_format": FORMAT,
        "id": uuid.uuid4().hex[:16],
        **machine(),
        "config_source": plan.source,
        "experiment": config_file.from_plan(plan),
        "task": identity(make_task(plan.env)),
        "labels": plan.labels(),
        "waves": [],
    }


def replan(manifest: dict[str, Any], env: Any, config: Any, sweep: Any) -> Plan:
    """The folder's plan. Python objects must be given again, and must match what was saved."""
    saved = {key: x for key, x in manifest["experiment"].items() if key != "start_from"}
    saved = migrations.with_words_as_true(saved) if manifest["first_format"] == 1 else saved
    needs = {"env": (env, ["env", "env_arguments"]), "config": (config, ["algorithm", "config"])}
    for name, (given, keys) in {**needs, "sweep": (sweep, ["sweep"])}.items():
        if given is None and f'"{notation.CUSTOM}' in json.dumps([saved.get(key) for key in keys]):
            raise InputError(
                f"This run's {name} was a Python object, and a folder holds no code. "
                f"Open it from Python, and pass the same {name}= again."
            )
    if config is None:  # not from today's preset: settings added since then take their defaults
        settings = registry.find(saved["algorithm"]).Config
        config = settings(**notation.read(saved["config"], settings))
    elif manifest["first_format"] == 1:
        config = migrations.with_saved_range(config, saved["config"])
    plan = config_file.to_plan(saved, env, config, sweep)
    now = config_file.from_plan(plan)
    if manifest["first_format"] == 1:
        now = migrations.with_saved_name(now, saved["env"])
    pairs = [*_pairs(saved, now)]
    if env is not None and "task" in manifest:
        pairs += [
            ("env", manifest["task"][key], x) for key, x in identity(make_task(plan.env)).items()
        ]
    for key, old, new in pairs:
        if json.dumps(old, sort_keys=True) != json.dumps(new, sort_keys=True):
            raise InputError(
                f"{key} was {old!r} in this run, but is now {new!r}. Pass the same again."
            )
    if manifest["first_format"] > 1:
        return plan
    setups = [
        x.replace(
            task=migrations.with_spaces_as_read(x.task),
            config=migrations.with_whole_observations(x.config),
        )
        for x in plan.setups
    ]
    return dataclasses.replace(plan, setups=setups)


def _pairs(saved: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each saved value beside today's. A later version may have settings that were not saved."""
    for key in dict.fromkeys([*saved, "env_params", "env_arguments", "sweep"]):
        if key == "config":
            yield from ((name, x, now[key].get(name)) for name, x in saved[key].items())
        else:
            yield key, saved.get(key), now.get(key)
