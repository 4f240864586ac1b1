"""What an experiment returns: labelled tables, statistics, and each run's agent."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxrl.blocks import notation
from jaxrl.blocks.settings import checked_flag, checked_number
from jaxrl.errors import InputError, unknown
from jaxrl.experiment import checkpoints, programs, stats
from jaxrl.experiment.plan import Plan
from jaxrl.experiment.tables import Tables
from jaxrl.experiment.wave import with_keys
from jaxrl.loops.carry import Setup
from jaxrl.loops.evaluation import evaluate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_evaluate = jax.jit(evaluate, static_argnames=("episodes", "greedy"))


class Result:
    """An experiment's outcome, from `train`, `resume` or `load`.

    Attributes:
        runs: A row for each run: `run`, `seed`, each swept name, `steps`, `updates`,
            `final_return`, `diverged`, and the rest of its last evaluation.
        curves: A row for each logged point: `run`, `step`, `episodes`, `updates`, `train_return`,
            `episode_length`, `eval_return`, and the algorithm's metrics.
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
        self._manifest, self._agents, self._plan = manifest, agents, plan
        self.experiment: dict[str, Any] = manifest["experiment"]
        self.compile_seconds, self.run_seconds = compile_seconds, run_seconds
        seeds = self.experiment["seeds"]
        self._seeds_each: int = seeds if isinstance(seeds, int) else len(seeds)
        self.swept: list[str] = list(manifest["labels"][0])
        total = len(manifest["labels"]) * self._seeds_each
        self.unfinished: int = 0 if finished is None else total - finished
        # Labels come from the manifest, where they keep their types, and never from a CSV file.
        measured = tables.runs.drop(columns=self.swept, errors="ignore")
        labels = pd.DataFrame(manifest["labels"]).iloc[measured["run"] // self._seeds_each]
        parts = [measured.iloc[:, :2], labels.reset_index(drop=True), measured.iloc[:, 2:]]
        self.tables = tables._replace(runs=pd.concat(parts, axis=1))
        self.runs, self.curves, self.episodes = self.tables

    def __repr__(self) -> str:
        return f"<Result of {len(self.runs)} runs: {self.title}>"

    @property
    def title(self) -> str:
        """The algorithm and the environment."""
        algorithm = self.experiment["algorithm"].removeprefix(notation.CUSTOM)
        return f"{algorithm} on {self.environment}"

    @property
    def environment(self) -> str:
        """The environment's name, and its protocol if that is not the default."""
        layers = self.experiment.get("env_arguments", {}).get("classes", [])
        unpacked = "StickyActions" in layers and self.experiment["env"].endswith("-MinAtar")
        is_published = self.experiment.get("published_protocol") or unpacked
        protocol = " (published protocol)" if is_published else ""
        name = self.experiment["env"].removeprefix(notation.CUSTOM)
        return (layers[-1] if name in layers else name) + protocol

    @property
    def task(self) -> dict[str, Any] | None:
        """The environment's `layers` and `params` in full, unless the folder is older than that."""
        return self._manifest.get("task")

    @property
    def steps(self) -> int:
        """The most environment steps that any run took."""
        return int(self.runs["steps"].max())

    @property
    def updates(self) -> int:
        """The most updates that any run made."""
        return int(self.runs["updates"].max())

    @property
    def steps_per_second(self) -> float:
        """Environment steps of all runs together, per second of `run_seconds`."""
        return int(self.runs["steps"].sum()) / self.run_seconds

    def config(self, run: int = 0) -> Any:
        """A run's config, with its swept values."""
        return self.setup(run).config

    def setup(self, run: int = 0) -> Setup:
        """A run's algorithm, config and environment."""
        checked_number("run", run, int, low=0)
        if run not in self.runs["run"].to_numpy():
            raise InputError(f"There is no run {run}. See the run column of result.runs.")
        return self._plan().setups[int(run) // self._seeds_each]

    def state(self, run: int = 0) -> Any:
        """A run's train state, as its algorithm's `update` takes it."""
        setup = self.setup(run)
        like = programs.layout(setup, self._plan().shape(setup))[0].state
        wave, runs = next(x for x in enumerate(self._manifest["waves"]) if run in x[1])
        if isinstance(path := self._agents[wave], Path):
            if not path.exists():
                raise InputError(f"The checkpoint with run {run}'s agent is gone: {path}")
            checkpoints.verified_index(path, "agents")
            self._agents[wave] = checkpoints.read_agents(path, like)
        row = runs.index(run)
        return jax.tree.map(
            lambda x, all_: with_keys(x, jnp.asarray(all_[row])), like, self._agents[wave]
        )

    def policy(self, run: int = 0, greedy: bool | None = None) -> Callable[[jax.Array, Any], Any]:
        """A run's policy, a pure function `(key, one observation) -> action`, as it was scored."""
        setup, state, step = self.setup(run), self.state(run), self._steps_of(run)
        greedy = self._greedy(greedy)

        def policy(key: jax.Array, obs: Any) -> jax.Array:
            spec = setup.task.spec
            batch = jax.tree.map(lambda _, x: jnp.asarray(x)[None], spec.obs, obs)
            act = setup.algorithm.act
            actions, _ = act(key, state, batch, setup.config, step=step, greedy=greedy)
            return setup.task.applied(actions[0])

        return policy

    def evaluate(
        self, run: int = 0, episodes: int = 100, seed: int = 0, greedy: bool | None = None
    ) -> dict[str, float]:
        """Score a run's final policy again, on new episodes."""
        scores = _evaluate(
            programs.seed_key(checked_number("seed", seed, int, low=0)),
            self.setup(run),
            self.state(run),
            self._steps_of(run),
            episodes=checked_number("episodes", episodes, int, low=1),
            max_steps=self.experiment["eval_max_steps"],
            greedy=self._greedy(greedy),
        )
        return {name: float(score) for name, score in scores.items()}

    def save_gif(
        self, path: str | Path, run: int = 0, seed: int = 0, greedy: bool | None = None
    ) -> None:
        """Save one episode of a run's final policy as an animation."""
        from jaxrl.envs.video import save_gif

        save_gif(path, self.setup(run).task, self.policy(run, greedy), programs.seed_key(seed))

    def scores(self) -> pd.Series:
        """Each run's `final_return`, or its last `train_return` if evaluation was off.

        A diverged run gets minus infinity, below every finished one. All statistics use these.
        """
        if self.unfinished:
            raise InputError(
                f"{self.unfinished} runs are unfinished. Resume before comparing them."
            )
        scores = self.runs["final_return"]
        if not self.experiment["eval_episodes"]:
            scores = self.runs["run"].map(self.curves.groupby("run")["train_return"].last())
        return scores.mask(self.runs["diverged"], -np.inf).rename("score")

    def settings(self) -> list[tuple[dict[str, Any], pd.DataFrame]]:
        """Each swept setting, with its rows of `runs`."""
        groups = self.runs.groupby(self.runs["run"] // self._seeds_each)
        return [(self._manifest["labels"][index], rows) for index, rows in groups]

    def table(self) -> pd.DataFrame:
        """For each setting, the interquartile mean of `scores` with its 95% interval."""
        scores = self.scores()
        return pd.DataFrame(
            {
                **label,
                "runs": len(rows),
                "diverged": int(rows["diverged"].sum()),
                **dict(
                    zip(("iqm", "low", "high"), stats.iqm_or_nan(scores[rows.index]), strict=True)
                ),
            }
            for label, rows in self.settings()
        )

    def steps_to(self, threshold: float, metric: str = "train_return") -> pd.Series:
        """For each run, the first logged step with `metric` at `threshold` or above.

        A run that never gets there, or that diverged, has infinity.
        """
        self.check_metric(metric)
        threshold = checked_number("threshold", threshold, float)
        first = self.curves[self.curves[metric] >= threshold].groupby("run")["step"].min()
        return self.runs["run"].map(first).astype(float).mask(self.runs["diverged"]).fillna(np.inf)

    def check_metric(self, metric: str) -> None:
        """Refuse a name that `curves` does not have."""
        if metric not in self.curves:
            raise unknown("metric", metric, self.curves.columns)

    def summary(self) -> str:
        """The scores, how they were measured, and the speed."""
        from jaxrl.experiment.report import summary

        return summary(self, self._manifest["config_source"], self._manifest["backend"])

    def plot(self, path: str | Path | None = None, **options: Any) -> "Figure":
        """Learning curves, and for a sweep its sensitivity or heat map. See `jaxrl.plot`."""
        from jaxrl.experiment.plots import plot

        return plot({"": self}, path, **options)

    def _greedy(self, given: Any) -> Any:
        if isinstance(given, str):
            return checked_flag("greedy", given)
        return self.experiment["greedy"] if given is None else given

    def _steps_of(self, run: int) -> int:
        return int(self.runs["steps"][self.runs["run"] == run].iloc[0])
