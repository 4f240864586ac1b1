"""What a study searches: ranges and choices for settings, and each algorithm's default ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.algorithms import registry
from jaxrl.algorithms.parts.configs import EpsilonConfig
from jaxrl.algorithms.parts.estimators import Estimator, EstimatorConfig
from jaxrl.core.settings import checked_flag, checked_number, field_types
from jaxrl.errors import InputError, unknown
from jaxrl.networks import notation
from jaxrl.runtime.plan import Plan

Space = dict[str, Any]  # a `Range` or a list of choices for each name


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, or the whole ones for a count. `log` draws by ratio."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        ends = {
            x: checked_number(f"A Range's {x}", getattr(self, x), float) for x in ("low", "high")
        }
        vars(self).update(ends, log=checked_flag("log", self.log))
        if self.low >= self.high or (self.log and self.low <= 0):
            raise InputError(f"{self} needs low below high, and above 0 with log.")


# All are numbers that a program takes as arguments, so that a batch of trials compiles once.
_NETWORK = {"learning_rate": Range(1e-4, 1e-2, log=True), "gamma": [0.9, 0.97, 0.99, 0.995]}
_EPSILON = _NETWORK | {"epsilon_end": Range(0.005, 0.2, log=True)}
_POLICY = _NETWORK | {"critic_rate_scale": Range(0.5, 10, log=True)}
_ENTROPY = _POLICY | {"entropy_weight": Range(1e-4, 0.05, log=True)}
_TWIN = _NETWORK | {"tau": Range(0.002, 0.1, log=True)}
_DQN = _EPSILON | {"target_period": Range(10, 1_000, log=True)}
DEFAULTS: dict[str, Space] = {
    "dqn": _DQN,
    "dyna": _DQN | {"model_rate_scale": Range(0.3, 3, log=True)},
    "pqn": _EPSILON | {"td_lambda": Range(0.3, 0.99)},
    "a2c": _ENTROPY | {"gae_lambda": Range(0.7, 1)},
    "ppo": _ENTROPY | {"gae_lambda": Range(0.7, 1), "clip_range": Range(0.1, 0.4)},
    "q_actor_critic": _ENTROPY | {"td_lambda": Range(0, 1)},
    "reinforce": _NETWORK,
    "sac": _TWIN
    | {"initial_temperature": Range(0.01, 1, log=True), "target_entropy": Range(-2, 0)},
    "td3": _TWIN | {"exploration_std": Range(0.05, 0.6), "smoothing_std": Range(0.05, 0.4)},
    "cem": {
        "elite_fraction": Range(0.05, 0.5),
        "initial_std": Range(0.1, 3, log=True),
        "extra_std": Range(0.01, 1, log=True),
    },
    **dict.fromkeys(["q_learning", "sarsa", "dyna_q"], _EPSILON),
}


def default_space(plans: list[Plan]) -> Space:
    """The algorithm's, or its parent's. Schedules' lengths join it where all runs are as long."""
    config, algorithm = plans[0].config, plans[0].setups[0].algorithm
    while algorithm.name not in DEFAULTS and (parent := registry.parent_of(algorithm)):
        algorithm = parent
    if algorithm.name not in DEFAULTS:
        why = (
            "Its return is that of a fixed policy" if algorithm.name == "prediction" else "Give one"
        )
        raise InputError(f"{algorithm.name} has no default space. {why}.")
    space, steps = dict(DEFAULTS[algorithm.name]), plans[0].options.steps
    if isinstance(config, EstimatorConfig):
        estimator = Estimator(plans[0].setups[0].task.spec, 1, config.replace(learning_rate=None))
        if estimator.is_linear:
            rate = float(estimator.step_size(0))
            space["learning_rate"] = Range(rate / 10, min(rate * 5, 1), log=True)
    if getattr(config, "has_own_rate", False):
        del space["learning_rate"]
    if all(plan.options.steps == steps for plan in plans):
        lengths = {
            "epsilon_steps": Range(steps // 50 + 1, steps // 2 + 2, log=True),
            "decay_steps": [steps],
        }
        space |= {name: x for name, x in lengths.items() if name in vars(config)}
    if isinstance(config, EpsilonConfig) and config.epsilon_start == 0:  # it explores otherwise
        space = {name: x for name, x in space.items() if not name.startswith("epsilon")}
    return space


def checked_space(space: Any, plans: list[Plan]) -> Space:
    """A user's space, after trying each of its ends and choices."""
    if not isinstance(space, Mapping) or not space:
        raise InputError("space maps settings to a jaxrl.Range or to a list of choices.")
    types, found = field_types(type(plans[0].config)), {}
    for name, values in space.items():
        if name not in types:
            raise unknown("setting", name, types)
        if not isinstance(values, Range | list) or values == []:
            raise InputError(f"{name} needs a jaxrl.Range or a list of choices, not {values!r}.")
        for value in values if isinstance(values, list) else (values.low, values.high):
            plans[0].config.replace(**{name: value})
        found[name] = values
    return found


def is_count(config: Any, name: str) -> bool:
    """Whether a setting takes only whole numbers."""
    return float not in field_types(type(config))[name]


def write(space: Space) -> dict[str, Any]:
    """As a config file holds it."""
    return {
        name: vars(x) if isinstance(x, Range) else notation.write(x) for name, x in space.items()
    }


def read(table: Mapping[str, Any], settings: Any) -> Space:
    """What `write` wrote."""

    def values(name: str, x: Any) -> Any:
        if isinstance(x, dict):
            if not {"low", "high"} <= x.keys() <= {"low", "high", "log"}:
                raise InputError(f"{name}'s range needs low and high, and may have log.")
            return Range(**x)
        return (
            [notation.read({name: one}, settings)[name] for one in x] if isinstance(x, list) else x
        )

    return {name: values(name, x) for name, x in table.items()}
