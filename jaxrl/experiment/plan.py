"""What an experiment will run: its options, and a setup for every seed and swept value."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import presets
from jaxrl.blocks import notation
from jaxrl.blocks.configs import Config
from jaxrl.blocks.settings import MAX_COUNT, Settings, checked_number, field_types, setting
from jaxrl.envs.adapt import Env, make_task
from jaxrl.envs.make import change_params, make_env
from jaxrl.errors import InputError, TooLargeError
from jaxrl.loops.carry import Setup
from jaxrl.loops.run import LOG_POINTS, checked_steps, make_setup

Sweep = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]]

MAX_RUNS = 1_000_000
MAX_POINTS = 100_000
ENV_PREFIX = "env."
RESUMABLE_OPTIONS = ("memory_gib", "checkpoint_seconds", "join_kernels")


class Options(Settings):
    """How long each run is, and how it is measured. Only `steps` changes what it learns."""

    steps: int = setting(doc="Environment steps in each run.", low=1)
    eval_episodes: int = setting(32, doc="Episodes in an evaluation; 0 turns it off.", low=0)
    eval_every: int | None = setting(None, doc="Steps between evaluations before the last.", low=1)
    eval_max_steps: int = setting(100_000, doc="The cap on an evaluation episode.", low=1)
    greedy: bool | None = setting(None, doc="Score greedy actions, or else sampled ones.")
    log_every: int | None = setting(None, doc="Steps between logged points (1% of a run).", low=1)
    log_episodes: int = setting(0, doc="Also record so many first episodes one by one.", low=0)
    checkpoint_seconds: float = setting(120.0, doc="Seconds between checkpoints.", low=0)
    memory_gib: float | None = setting(
        None, doc="Memory to use on each device; by default, most of what is free.", low=1e-9
    )
    join_kernels: bool = setting(True, doc="On CPU, use jaxrl's compiler pass for small kernels.")


class Member(NamedTuple):
    """One run of an experiment."""

    run: int
    seed: int
    setting: int  # an index into the plan's settings and setups


class Shape(NamedTuple):
    """What programs are compiled for, beside a setup's structure."""

    points: int
    eval_episodes: int
    greedy: bool
    join_kernels: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    """An experiment, checked and ready to place. Runs are ordered by setting, then by seed."""

    env: Any
    config: Any
    source: str  # where the config came from, in words
    options: Options
    seeds: list[int]
    settings: list[dict[str, Any]]  # the swept values, or one empty setting
    setups: list[Setup]

    @property
    def members(self) -> list[Member]:
        """Every run."""
        pairs = itertools.product(range(len(self.settings)), self.seeds)
        return [Member(run, seed, setting) for run, (setting, seed) in enumerate(pairs)]

    def groups(self) -> list[list[Member]]:
        """The runs, split into sets that differ only in numbers, and so share compiled programs."""
        numbers: dict[Any, int] = {}
        programs = [numbers.setdefault(signature(setup), len(numbers)) for setup in self.setups]
        groups: list[list[Member]] = [[] for _ in numbers]
        for member in self.members:
            groups[programs[member.setting]].append(member)
        return groups

    def points(self, setup: Setup) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which a run is logged, and whether it is evaluated at each."""
        options, warm_up = self.options, setup.pace.warm_up
        logged = np.arange(0, options.steps, options.log_every)
        evaluated = np.arange(0, options.steps, options.eval_every or MAX_COUNT)[1:]
        evaluated = np.append(np.maximum(evaluated, warm_up), options.steps)
        ends = np.union1d(logged[logged > warm_up], evaluated)
        return ends.astype(np.int32), np.isin(ends, evaluated) & (options.eval_episodes > 0)

    def shape(self, setup: Setup) -> Shape:
        """A device logs into a window of one of two sizes, so that experiments share programs."""
        options, points = self.options, 128 if len(self.points(setup)[0]) <= 128 else 2_048
        return Shape(points, options.eval_episodes, bool(options.greedy), options.join_kernels)

    def labels(self) -> list[dict[str, Any]]:
        """Each setting as plain values, with every name that any setting sweeps."""
        names = dict.fromkeys(name for setting in self.settings for name in setting)

        def value(setup: Setup, name: str) -> Any:
            owner = setup.task.params if name.startswith(ENV_PREFIX) else setup.config
            plain = notation.write(getattr(owner, name.removeprefix(ENV_PREFIX)))
            return str(plain) if isinstance(plain, list | dict) else plain

        labels = [{name: value(setup, name) for name in names} for setup in self.setups]
        for name in names:  # two Python objects must not merge because they have one class
            seen: list[Any] = []
            for label, swept in zip(labels, self.settings, strict=True):
                if str(label[name]).startswith(notation.CUSTOM) and name in swept:
                    seen += [] if swept[name] in seen else [swept[name]]
                    label[name] += f" {seen.index(swept[name]) + 1}"
        return labels


def signature(setup: Setup) -> Any:
    """What decides a setup's compiled programs."""
    leaves, structure = jax.tree.flatten(setup)
    return structure, tuple((np.shape(leaf), jax.dtypes.result_type(leaf)) for leaf in leaves)


def make_plan(
    env: Env,
    config: Config | str | presets.Preset,
    seeds: int | Iterable[int] = 1,
    sweep: Sweep | None = None,
    steps: int | None = None,
    **options: Any,
) -> Plan:
    """Check everything that can be checked before compiling."""
    env = make_env(env) if isinstance(env, str) else env
    chosen = presets.resolve(config, env, steps)
    for name in options.keys() & vars(chosen.config).keys():
        raise InputError(f"{name} belongs to the config. Pass jaxrl.preset(name, env, {name}=...).")
    checked = Options(steps=chosen.steps, **options)
    greedy = [checked.greedy, chosen.greedy, chosen.config.scored_greedily]
    checked = checked.replace(
        greedy=next(choice for choice in greedy if choice is not None),
        log_every=checked.log_every or math.ceil(checked.steps / LOG_POINTS),
    )
    if checked.steps / min(checked.log_every or 1, checked.eval_every or MAX_COUNT) > MAX_POINTS:
        most = MAX_POINTS * min(checked.log_every or 1, checked.eval_every or MAX_COUNT)
        raise TooLargeError(
            f"A run logs at most {MAX_POINTS:,} points.",
            "Raise log_every or eval_every.",
            f"This one can be extended to {most:,} steps.",
        )
    seeds = _seeds(seeds)
    settings = _settings(sweep, MAX_RUNS // len(seeds))
    base = make_setup(make_task(env), chosen.config, checked.log_episodes)
    setups = [_vary(base, setting) for setting in settings]
    for setup in setups:
        checked_steps(setup, checked.steps)
    plan = Plan(env, chosen.config, chosen.source, checked, seeds, settings, setups)
    label, copies = collections.Counter(map(repr, plan.labels())).most_common(1)[0]
    if copies > 1:
        raise InputError(f"sweep repeats {label}, whose runs would count twice. Remove the copy.")
    return plan


def _seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or not np.iterable(seeds):
        return list(range(checked_number("seeds", seeds, int, low=1, high=MAX_RUNS)))
    listed = itertools.islice(seeds, MAX_RUNS + 1)
    seeds = [checked_number("A seed", seed, int, low=0, high=2**32 - 1) for seed in listed]
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("seeds must be a count, or a list of different integers.")
    return seeds


def _settings(sweep: Any, most: int) -> list[dict[str, Any]]:
    """A grid or a list of settings, as a list."""
    if sweep is None or isinstance(sweep, Mapping):
        axes = {name: _axis(name, values) for name, values in (sweep or {}).items()}
        count = math.prod(map(len, axes.values()))
        settings: Any = (dict(zip(axes, x, strict=True)) for x in itertools.product(*axes.values()))
    elif isinstance(sweep, Sequence) and sweep and all(isinstance(x, Mapping) for x in sweep):
        count, settings = len(sweep), map(dict, sweep)
    else:
        raise InputError(
            "sweep must map names to lists of values, as in {'gamma': [0.9, 0.99]}, "
            "or list settings, as in [{'gamma': 0.9}, {'gamma': 0.99}]."
        )
    if count > most:
        raise InputError(
            f"An experiment has at most {MAX_RUNS:,} runs. Sweep fewer, or use fewer seeds."
        )
    return list(settings)


def _axis(name: str, values: Any) -> list[Any]:
    listed = [] if isinstance(values, str | Mapping) or not np.iterable(values) else list(values)
    if not listed:
        raise InputError(f"sweep needs a list of values for {name}, not {values!r}.")
    return listed


def _vary(base: Setup, setting: dict[str, Any]) -> Setup:
    of_config = {name: x for name, x in setting.items() if not name.startswith(ENV_PREFIX)}
    of_env = {n.removeprefix(ENV_PREFIX): x for n, x in setting.items() if n not in of_config}
    for name in of_config:
        if name in ("seed", "seeds", *field_types(Options)):
            raise InputError(f"{name} cannot be swept: it is the same for every setting.")
        if hasattr(base.task.params, name) and not hasattr(base.config, name):
            raise InputError(f"{name} belongs to the environment. Sweep it as {ENV_PREFIX}{name}.")
    task = base.task
    if of_env:  # made again, because spaces can depend on parameters
        task = make_task((task.env, change_params(task.params, of_env)))
    return make_setup(task, base.config.replace(**of_config), base.log_episodes)
