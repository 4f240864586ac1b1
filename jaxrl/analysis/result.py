"""What an experiment returns: labelled tables, statistics, and each run's agent."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.analysis import exported
from jaxrl.analysis.record import Record
from jaxrl.analysis.report import summary
from jaxrl.analysis.suite import SuiteRecord
from jaxrl.core.settings import checked_flag, checked_number
from jaxrl.core.waiting import waiting
from jaxrl.errors import InputError
from jaxrl.loops.actor import Actor
from jaxrl.loops.carry import Setup
from jaxrl.loops.evaluation import evaluate
from jaxrl.runtime import programs
from jaxrl.runtime.plan import Plan
from jaxrl.storage import checkpoints
from jaxrl.storage.snapshot import BEST, with_keys
from jaxrl.storage.tables import Tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_evaluate = jax.jit(evaluate, static_argnames=("episodes", "greedy"))


class Result(Record):
    """An experiment's outcome, from `train`, `resume` or `load`.

    Attributes:
        runs: A row for each run: `run`, `seed`, each swept name, `steps`, `updates`,
            `final_return`, `diverged`, and the rest of its last evaluation.
        curves: A row for each logged point: `run`, `step`, `episodes`, `updates`, `train_return`,
            `episode_length`, `eval_return`, any `log_info`, and the algorithm's metrics.
        episodes: With `log_episodes`, a row for each of a run's first episodes as they ended:
            `run`, `episode` (from 1), `return` and `length`.
        experiment: The resolved settings, as in the folder's `config.toml`.
        swept: The swept names.
        unfinished: How many runs have steps left to take. Only a loaded folder can have any.
        compile_seconds: Time spent tracing and compiling.
        run_seconds: Time spent on everything else: training, evaluation and checkpoints.
    """

    def __init__(
        self,
        manifest: dict[str, Any],
        tables: Tables,
        agents: dict[int, Any],
        plan: Callable[[], Plan],
        compile_seconds: float,
        run_seconds: float,
        finished: int | None = None,
    ) -> None:
        super().__init__(manifest, tables, compile_seconds, run_seconds, finished)
        self._agents, self._plan = agents, plan

    def config(self, run: int = 0) -> Any:
        """A run's config, with its swept values."""
        return self.setup(run).config

    def setup(self, run: int = 0) -> Setup:
        """A run's algorithm, config and environment."""
        self._check_run(run)
        return self._plan().setups[int(run) // self._seeds_each]

    def state(self, run: int = 0, step: int | None = None) -> Any:
        """A run's train state, as its algorithm's `update` takes it.

        It is the last, or the best under `keep_agents="best"`. Under `"all"`, `step` picks one.
        """
        setup = self.setup(run)
        like = programs.layout(setup, self._plan().shape(setup))[0].state
        stacked = checkpoints.fitted(f"Run {run}", self.arrays(run, step), like)
        return jax.tree.map(lambda x, one: with_keys(x, jnp.asarray(one[0])), like, stacked)

    def arrays(self, run: int = 0, step: int | None = None) -> dict[str, np.ndarray]:
        """The same state as named arrays with a leading axis of 1, which need none of your code."""
        self._check_run(run)
        wave, runs = next(x for x in enumerate(self._manifest["waves"]) if run in x[1])
        if isinstance(path := self._agents[wave], Path):
            if not path.exists():
                raise InputError(f"The checkpoint with run {run}'s agent is gone: {path}")
            checkpoints.verified_index(path, "agents")
            self._agents[wave] = checkpoints.read_agents(path)
        label = str(step) if step is not None else BEST if "kept_step" in self.runs else ""
        if not (found := checkpoints.selected(self._agents[wave], label)):
            raise InputError(
                f"No agent of step {step} was kept. keep_agents='all' keeps evaluated ones."
            )
        return {name: x[runs.index(run)][None] for name, x in found.items()}

    def policy(self, run: int = 0, greedy: bool | None = None) -> Callable[..., Any]:
        """A run's policy, a pure function `(key, one observation) -> action`, as it was scored.

        A recurrent one is `(key, observation, memory, reward) -> (action, memory)`, where `reward`
        came with the observation, and is needed only under `previous_reward`.
        """
        return exported.policy(self._actor(run, greedy), self._steps_of(run))

    def first_memory(self, run: int = 0) -> tuple[jax.Array, ...]:
        """What a recurrent `policy` starts each episode with."""
        return exported.first_memory(self._actor(run, None))

    def evaluate(
        self, run: int = 0, episodes: int = 100, seed: int = 0, greedy: bool | None = None
    ) -> dict[str, float]:
        """Score a run's policy again, on new episodes."""
        with self.setup(run).task.session(), waiting("Evaluating"):
            scores = _evaluate(
                programs.seed_key(checked_number("seed", seed, int, low=0)),
                self.setup(run),
                self.state(run),
                self._steps_of(run),
                episodes=checked_number("episodes", episodes, int, low=1),
                max_steps=self.experiment["eval_max_steps"],
                greedy=self._greedy(greedy),
            )
            jax.effects_barrier()
            return {name: float(score) for name, score in scores.items()}

    def save_gif(
        self, path: str | Path, run: int = 0, seed: int = 0, greedy: bool | None = None
    ) -> None:
        """Save one episode of a run's policy as an animation."""
        from jaxrl.envs.video import save_gif

        save_gif(path, self._actor(run, greedy), self._steps_of(run), programs.seed_key(seed))

    def summary(self) -> str:
        """The scores, how they were measured, and the speed."""
        return summary(self, self._manifest["config_source"], self._manifest["backend"])

    def plot(self, path: str | Path | None = None, **options: Any) -> "Figure":
        """Learning curves, and for a sweep its sensitivity or heat map. See `jaxrl.plot`."""
        from jaxrl.analysis.plots import plot  # matplotlib is slow to import

        return plot({"": self}, path, **options)

    def _actor(self, run: int, greedy: bool | None) -> Actor:
        return Actor(self.setup(run), self.state(run), self._greedy(greedy))

    def _check_run(self, run: int) -> None:
        if checked_number("run", run, int, low=0) not in self.runs["run"].to_numpy():
            raise InputError(f"There is no run {run}. See the run column of result.runs.")

    def _greedy(self, given: Any) -> Any:
        if isinstance(given, str):
            return checked_flag("greedy", given)
        return self.experiment["greedy"] if given is None else given

    def _steps_of(self, run: int) -> int:
        return int(self.runs.get("kept_step", self.runs["steps"])[self.runs["run"] == run].iloc[0])


class Suite(SuiteRecord):
    """One method's outcome on several tasks, from `train_suite`, `resume` or `load`.

    Attributes:
        results: Each task's `Result`. In a stopped suite, one that has not been reached is None.
        references: For each task that has them, the returns that count as 0 and as 1.
    """

    def plot(self, path: str | Path | None = None, **options: Any) -> "Figure":
        """See `jaxrl.plot`."""
        from jaxrl.analysis.plots import plot

        return plot({"": self}, path, **options)
