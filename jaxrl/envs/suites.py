"""Named lists of tasks, and the scores that their results are normalized between."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl.core.settings import checked_number
from jaxrl.envs.make import make_env
from jaxrl.errors import InputError, unknown

ZOO = "the Stable-Baselines3 zoo's benchmark"
MINATAR = "DQN after 5 million steps in Young and Tian (2019), read from a plot"


class Reference(NamedTuple):
    """The returns that count as 0 and as 1."""

    random: float
    score: float
    source: str = "your own"


# benchmarks/defaults.py measures the first of each.
SUITES = {
    "classic": {
        "CartPole-v1": Reference(22.4, 500, f"DQN in {ZOO}"),
        "Acrobot-v1": Reference(-498.9, -77, f"DQN in {ZOO}"),
        "MountainCar-v0": Reference(-200, -101, f"DQN in {ZOO}"),
    },
    "classic-continuous": {
        "Pendulum-v1": Reference(-1237, -172, f"PPO in {ZOO}"),
        "MountainCarContinuous-v0": Reference(-33.1, 88, f"PPO in {ZOO}"),
    },
    "minatar": {
        "Asterix-MinAtar": Reference(0.5, 16.5, MINATAR),
        "Breakout-MinAtar": Reference(0.51, 10, MINATAR),
        "Freeway-MinAtar": Reference(0.14, 50, MINATAR),
        "Seaquest-MinAtar": Reference(0.1, 20, MINATAR),
        "SpaceInvaders-MinAtar": Reference(2.77, 44, MINATAR),
    },
}


def named(suite: str) -> dict[str, Any]:
    """A suite's environments. MinAtar's follow the published protocol."""
    if suite not in SUITES:
        raise unknown("suite", suite, SUITES)
    return {name: make_env(name, published_protocol=suite == "minatar") for name in SUITES[suite]}


def shipped(experiment: Mapping[str, Any]) -> Reference | None:
    """The reference for an experiment's task, if it is exactly a task of a named suite."""
    sweep = experiment.get("sweep", [])
    is_swept = any(name.startswith("env.") for setting in sweep for name in setting)
    if is_swept or experiment.get("env_params") or experiment.get("env_arguments"):
        return None
    is_published = bool(experiment.get("published_protocol"))
    fitting = (tasks for suite, tasks in SUITES.items() if is_published == (suite == "minatar"))
    return next((x[experiment["env"]] for x in fitting if experiment["env"] in x), None)


def checked_references(given: Any, tasks: Any) -> dict[str, Reference]:
    """A user's `{task: (random, reference)}`."""
    if not isinstance(given := given or {}, Mapping):
        raise InputError("references maps tasks to pairs, as in {'CartPole-v1': (22, 500)}.")
    found = {}
    for name, pair in given.items():
        if name not in tasks:
            raise unknown("task in references", name, tasks)
        if not isinstance(pair, tuple | list) or len(pair) not in (2, 3):
            raise InputError(f"{name} needs a random score and a reference score, not {pair!r}.")
        random, score = (checked_number(f"A reference of {name}", x, float) for x in pair[:2])
        if score <= random:
            raise InputError(f"{name}'s reference ({score:g}) must be above random ({random:g}).")
        found[name] = Reference(random, score, *map(str, pair[2:]))
    return found
