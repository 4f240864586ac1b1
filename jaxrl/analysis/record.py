"""An experiment's labelled tables, and their statistics."""

from typing import Any

import numpy as np
import pandas as pd

from jaxrl.analysis import stats
from jaxrl.core.settings import checked_number
from jaxrl.errors import InputError, unknown
from jaxrl.networks import notation
from jaxrl.storage.tables import Tables


class Record:
    """What a result can say without its agents."""

    def __init__(
        self,
        manifest: dict[str, Any],
        tables: Tables,
        compile_seconds: float,
        run_seconds: float,
        finished: int | None = None,
    ) -> None:
        self._manifest = manifest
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
