"""What a study returns: its trials, its winner, and how that did on fresh seeds."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxrl.analysis import report
from jaxrl.presets import Preset

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Tuning:
    """A study's outcome, from `tune`, `resume` or `load`.

    Attributes:
        trials: A row for each: `trial`, its settings, its `score`, and whether it `diverged` or
            was `refused` as a config.
        finalists: The best few with their scores on new seeds. Trial -1 is the config as given.
        changes: The winner's settings, as a config file holds them.
        confirmation: The winner on seeds that played no part, as a `Result` or a `Suite`.
        importance: Each setting's share in making the best trials so.
        budget: The `runs`, `steps` and `seconds` that the search and the finalists took.
    """

    def __init__(
        self, index: dict[str, Any], confirmation: Any, preset: Callable[[], Preset]
    ) -> None:
        self._index, self._preset, self.confirmation = index, preset, confirmation
        self.trials, self.finalists = (_table(index[name]) for name in ("trials", "finalists"))
        self.changes: dict[str, Any] = index["finalists"][index["winner"]]["setting"]
        self.importance: dict[str, float] = index["importance"]
        self.budget: dict[str, float] = index["budget"]

    @property
    def preset(self) -> Preset:
        """The winner, for `train` or `train_suite`. From a suite, it has a form for each task."""
        return self._preset()

    def summary(self) -> str:
        """The budget, the winner and its fresh score."""
        budget, lost = self.budget, self.trials[["diverged", "refused"]].sum()
        settings = ", ".join(f"{name}={report.text(x)}" for name, x in self.changes.items())
        shares = ", ".join(f"{name} {x:.0%}" for name, x in self.importance.items())
        return "\n".join(
            [
                f"{len(self.trials)} trials of {self._index['seeds']} seeds"
                + "".join(f", {count} {fate}" for fate, count in lost.items() if count)
                + f", then {len(self.finalists)} finalists on new seeds: {budget['runs']:,} runs, "
                f"{budget['steps']:,} steps, {budget['seconds']:.0f} s",
                f"winner: {settings or 'the config as it was given'}",
                *([f"what mattered: {shares}"] if shares else []),
                "the winner, on seeds that played no part:",
                self.confirmation.summary(),
            ]
        )

    def plot(self, path: str | Path | None = None) -> "Figure":
        """What mattered, the search's progress, and the score against each setting."""
        from jaxrl.analysis.plots import draw  # matplotlib is slow to import

        space = {
            name: x for name, x in self._index["space"].items() if self.trials[name].nunique() > 1
        }
        chosen: list[Any] = [(self._importance,)] * bool(self.importance)
        chosen += [(self._scores, name, x) for name, x in {"trial": {}, **space}.items()]
        title = f"{len(self.trials)} trials. The star is the winner, and a cross has no score."
        return draw(chosen, title, path, columns=3)

    def _importance(self, axes: Any) -> None:
        axes.barh([*self.importance][::-1], [*self.importance.values()][::-1])
        axes.set(xlabel="share in making the best trials so", title="what mattered")

    def _scores(self, axes: Any, name: str, domain: Any) -> None:
        x, scores = self.trials[name], self.trials["score"]
        if isinstance(domain, list):
            labels = [*map(report.text, domain)]
            x = x.map(lambda value: labels.index(report.text(value)))
            axes.set_xticks(range(len(labels)), labels, fontsize="small")
        lost = ~np.isfinite(scores)
        won = self.trials["trial"] == self.finalists["trial"][self._index["winner"]]
        axes.plot(x[~lost], scores[~lost], "o", alpha=0.6)
        axes.plot(
            x[lost], [0.03] * lost.sum(), "x", color="C3", transform=axes.get_xaxis_transform()
        )
        axes.plot(x[won], scores[won], "*", color="C1", markersize=14)
        if isinstance(domain, dict) and domain.get("log"):
            from jaxrl.analysis.panels import log_scale

            log_scale(axes)
        axes.set(xlabel=name, ylabel="score")


def _table(trials: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {"trial": x["trial"], **x["setting"], "score": x["score"]}
        | {fate: x["fate"] == fate for fate in ("diverged", "refused")}
        for x in trials
    )
