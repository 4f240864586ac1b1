"""From a wave's arrays to the tables that users read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxrl.loops import log as logs
from jaxrl.loops.log import Log
from jaxrl.storage.snapshot import Member, Scores, Snapshot


class Tables(NamedTuple):
    """See `Result` for the columns."""

    runs: pd.DataFrame
    curves: pd.DataFrame
    episodes: pd.DataFrame


def tabulate(members: list[Member], snapshot: Snapshot, steps: int) -> Tables:
    """The tables of a wave, whose runs are meant to take `steps`."""
    carry, diverged = snapshot.carry, _diverged(snapshot)
    final = snapshot.scores.get(steps, {"eval_return": np.full(len(members), np.nan)})
    best = dict(snapshot.kept.best)
    best.pop("chosen_by", None)
    kept_step = {"kept_step": best.pop("kept_step").astype(int)} if best else {}
    final = best or final
    final = {name: np.where(diverged, np.nan, x.astype(float)) for name, x in final.items()}
    runs = {
        "run": [member.run for member in members],
        "seed": [member.seed for member in members],
        "steps": carry.step.astype(int),
        "updates": carry.updates.astype(int),
        "final_return": final.pop("eval_return"),
        "diverged": diverged,
        **final,
        **kept_step,
    }
    history = np.zeros((0, 0, 2)) if carry.history is None else np.asarray(carry.history, float)
    rows, numbers = np.nonzero(~np.isnan(history[..., 1]))
    episodes = {
        "run": np.array(runs["run"])[rows],
        "episode": numbers + 1,
        "return": history[rows, numbers, 0],
        "length": history[rows, numbers, 1].astype(int),
    }
    points = curves(members, snapshot.log, snapshot.scores)
    return Tables(pd.DataFrame(runs), points, pd.DataFrame(episodes))


def curves(
    members: list[Member], log: Log, scores: Scores, span: Any = (0, np.inf)
) -> pd.DataFrame:
    """A row for each logged point that was completed within `span`, its start excluded."""
    ends, means = log.ends[0], logs.means(log)
    # A long iteration can leave points empty. Their evaluations belong to the row before.
    reached = np.maximum.accumulate(means["step"], axis=1)
    has_row = np.diff(reached, axis=1, prepend=0) > 0
    row_of = np.maximum.accumulate(np.where(has_row, np.arange(len(ends)), 0), axis=1)
    names = ["eval_return", *next(iter(scores.values()), ())]
    evaluations = {name: np.full(reached.shape, np.nan) for name in names}
    for point, scored in zip(np.searchsorted(ends, list(scores)), scores.values(), strict=True):
        rows = np.arange(len(members)), row_of[:, point]
        for name, values in scored.items():
            evaluations[name][rows] = values
    run = np.broadcast_to(np.array([member.run for member in members])[:, None], reached.shape)
    # So a row is complete only once the empty points after it have had their evaluations.
    complete = np.maximum(ends, ends[np.maximum(np.searchsorted(ends, reached, "right") - 1, 0)])
    shown = has_row & (complete > span[0]) & (complete <= span[1])
    columns = {"run": run, **means, **evaluations}
    return pd.DataFrame(
        {
            name: x[shown].astype(int if x.dtype.kind == "i" else float)
            for name, x in columns.items()
        }
    )


def join(parts: Iterable[Tables]) -> Tables:
    """The tables of several waves as one, in the order of the runs."""
    joined = (pd.concat(frames) for frames in zip(*parts, strict=True))
    return Tables(*(frame.sort_values("run", kind="stable", ignore_index=True) for frame in joined))


def _diverged(snapshot: Snapshot) -> np.ndarray:
    """Runs with a loss that was ever not finite, or with such a number in their state."""
    losses = [x for name, x in logs.totals(snapshot.log).items() if name.endswith("loss")]
    arrays = [*losses, *jax.tree.leaves(snapshot.carry.state)]
    return ~np.all([np.isfinite(x).all(tuple(range(1, x.ndim))) for x in arrays], axis=0)
