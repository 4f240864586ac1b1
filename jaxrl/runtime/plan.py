"""What an experiment will run: its options, and a setup for every seed and swept value."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxrl.core.settings import MAX_COUNT, Settings, setting
from jaxrl.loops.carry import Setup
from jaxrl.networks import notation
from jaxrl.storage.arrays import Arrays
from jaxrl.storage.snapshot import Member

ENV_PREFIX = "env."
RESUMABLE_OPTIONS = ("memory_gib", "checkpoint_seconds", "join_kernels", "devices_per_run")


class Options(Settings):
    """How long each run is, and how it is measured. Only `steps` changes what it learns."""

    steps: int = setting(doc="Environment steps in each run.", low=1)
    eval_episodes: int = setting(32, doc="Episodes in an evaluation; 0 turns it off.", low=0)
    eval_every: int | None = setting(None, doc="Steps between evaluations before the last.", low=1)
    eval_max_steps: int = setting(100_000, doc="The cap on an evaluation episode.", low=1)
    greedy: bool | None = setting(None, doc="Score greedy actions, or else sampled ones.")
    log_every: int | None = setting(None, doc="Steps between logged points (1% of a run).", low=1)
    log_episodes: int = setting(0, doc="Also record so many first episodes one by one.", low=0)
    log_info: tuple[str, ...] = setting(
        (), doc="Patterns for entries of the environment's info, logged at episodes' ends."
    )
    keep_agents: Literal["last", "best", "all"] = setting(
        "last", doc="Which of each run's evaluated agents to keep."
    )
    checkpoint_seconds: float = setting(120.0, doc="Seconds between checkpoints.", low=0)
    memory_gib: float | None = setting(
        None, doc="Memory to use on each device; by default, most of what is free.", low=1e-9
    )
    join_kernels: bool = setting(True, doc="On CPU, use jaxrl's compiler pass for small kernels.")
    devices_per_run: int = setting(
        1, doc="Spread each run's environments and minibatches over so many devices.", low=1
    )


class Shape(NamedTuple):
    """What programs are compiled for, beside a setup's structure."""

    points: int
    eval_episodes: int
    greedy: bool
    join_kernels: bool
    is_warm: bool  # whether runs start from given agents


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
    starts: Sequence[Arrays] = ()  # to fine-tune: an agent for each run, or one for all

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
        return Shape(
            points,
            options.eval_episodes,
            bool(options.greedy),
            options.join_kernels,
            bool(self.starts),
        )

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
