"""Statistics over runs, after Agarwal et al. (2021), with 95% intervals.

Runs are resampled within each environment. With few runs the percentile interval is far too narrow,
so each of its arms is stretched as Student's t stretches the normal one (after Hesterberg, 2015).

A diverged run scores minus infinity. So does a statistic or a bound that its score would enter.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy  # its submodules load on first use
from numpy.typing import ArrayLike

from jaxrl.errors import InputError, unknown

RESAMPLES = 2_000
BOTTOM = -1e100  # stands in for minus infinity, which sums and interpolation would turn into NaN
Z = 1.959964  # the normal distribution's 97.5th percentile
Aggregate = Literal["iqm", "mean", "median", "optimality_gap"]


class Estimate(NamedTuple):
    """A statistic and its interval, which is NaN for a single run or with no resamples."""

    value: Any
    low: Any
    high: Any

    def __str__(self) -> str:
        if np.ndim(self.value):
            return "\n".join(str(Estimate(*one)) for one in zip(*self, strict=True))
        if np.isinf(self.value):
            return "diverged"
        interval = "" if np.isnan(self.low) else f" [{self.low:.4g}, {self.high:.4g}]"
        return f"{self.value:.4g}{interval}"


def iqm(scores: ArrayLike, resamples: int = RESAMPLES) -> Estimate:
    """The mean of the middle half of one task's runs, which lie along the last axis."""
    return aggregate(_checked(scores)[..., None, :], "iqm", resamples)


def iqm_or_nan(scores: ArrayLike) -> Estimate:
    """`iqm`, or NaN where a run has no score at all, as when no episode ended."""
    return iqm(scores) if np.all(np.asarray(scores) < np.inf) else Estimate(np.nan, np.nan, np.nan)


def aggregate(
    scores: ArrayLike, statistic: Aggregate = "iqm", resamples: int = RESAMPLES
) -> Estimate:
    """One figure for normalized `[environments, runs]` scores, as `Suite.scores` gives them.

    `iqm` is over all runs, and `mean` and `median` over the environments' means. `optimality_gap`
    is how far a run falls short of 1, on average.
    """
    values = _checked(scores)
    if values.ndim < 2:
        raise InputError("aggregate takes [environments, runs] scores. For one task, use iqm.")
    if statistic == "optimality_gap":
        value, low, high = aggregate(np.minimum(values, 1), "mean", resamples)
        return Estimate(1 - value, np.maximum(1 - high, 0), 1 - low)
    if statistic not in _AGGREGATES:
        raise unknown("statistic", statistic, [*_AGGREGATES, "optimality_gap"])
    return _bootstrap(_AGGREGATES[statistic], resamples, values)


def probability_of_improvement(scores: ArrayLike, baseline: ArrayLike) -> Estimate:
    """The chance that a run from `scores` beats one from `baseline`. Ties count half.

    For `[environments, runs]` scores it is the mean of that chance over the environments.
    """

    def wins(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        n, m = x.shape[-1], y.shape[-1]
        ranks = scipy.stats.rankdata(np.concatenate([x, y], -1), axis=-1)
        return (ranks[..., :n].sum(-1) - n * (n + 1) / 2).mean(-1) / (n * m)

    ours, theirs = (np.atleast_2d(_checked(x)) for x in (scores, baseline))
    if ours.shape[:-1] != theirs.shape[:-1]:
        raise InputError("Both sets of scores must be of the same environments.")
    ranks = scipy.stats.rankdata(np.concatenate([ours, theirs], -1), axis=-1)
    found = _bootstrap(wins, RESAMPLES, *np.split(ranks, [ours.shape[-1]], -1))
    return _as_share(found, ours.shape[-2] * min(ours.shape[-1], theirs.shape[-1]))


def performance_profile(scores: ArrayLike, thresholds: ArrayLike) -> Estimate:
    """For each threshold, the share of runs that score above it, in one or several environments."""
    values = np.atleast_2d(_checked(scores))
    above = values > np.asarray(thresholds)[..., None, None]
    return _as_share(aggregate(above, "mean"), values.size)


def _middle_mean(x: np.ndarray) -> np.ndarray:
    pooled = np.sort(x.reshape(*x.shape[:-2], -1))
    cut = pooled.shape[-1] // 4
    return pooled[..., cut : pooled.shape[-1] - cut].mean(-1)


_AGGREGATES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "iqm": _middle_mean,
    "mean": lambda x: x.mean((-2, -1)),
    "median": lambda x: np.median(x.mean(-1), -1),
}


def _checked(scores: ArrayLike) -> np.ndarray:
    try:
        values = np.asarray(scores, float)
    except ValueError:
        raise InputError("Statistics need numbers, and as many runs in each environment.") from None
    if not values.size or not values.ndim or not np.all(values < np.inf):
        raise InputError("Statistics need a list of finite scores, as result.scores() gives.")
    return np.maximum(values, BOTTOM)


def _bootstrap(statistic: Callable[..., Any], resamples: int, *samples: np.ndarray) -> Estimate:
    """For a statistic of `[..., environments, runs]` samples."""
    value, runs = statistic(*samples), min(x.shape[-1] for x in samples)
    if not resamples or runs < 2:
        return Estimate(_restored(value), value * np.nan, value * np.nan)
    rng, batch = np.random.default_rng(0), max(1, 2**22 // sum(x.size for x in samples))
    values, means = [], []
    for done in range(0, resamples, batch):
        drawn = [_resampled(rng, x, min(batch, resamples - done)) for x in samples]
        values.append(statistic(*drawn))
        means.append(np.concatenate([x.mean(-1) for x in drawn], -1))
    replicates = np.concatenate(values, -1)
    freedom = (runs - 1) * _effective_groups(replicates, np.concatenate(means, -2))
    stretch = np.sqrt(runs / (runs - 1)) * scipy.special.stdtrit(freedom, 0.975) / Z
    stretch = np.where(np.isinf(_restored(value)), 1, stretch)
    bounds = np.percentile(replicates, [2.5, 97.5], -1)
    low, high = np.where(stretch > 1, value + stretch * (bounds - value), bounds)
    return Estimate(*map(_restored, (value, np.minimum(low, value), np.maximum(high, value))))


def _resampled(rng: np.random.Generator, x: np.ndarray, count: int) -> np.ndarray:
    environments, runs = x.shape[-2:]
    return x[..., np.arange(environments)[:, None], rng.integers(runs, size=(count, *x.shape[-2:]))]


def _effective_groups(replicates: np.ndarray, means: np.ndarray) -> np.ndarray:
    """How many groups of runs the spread really rests on (Satterthwaite, 1946).

    A group's share is its mean's squared correlation with the statistic, over the resamples.
    """

    def unit(x: np.ndarray) -> np.ndarray:
        x = x - x.mean(-2, keepdims=True)
        return x / np.maximum(np.linalg.norm(x, axis=-2, keepdims=True), 1e-12)

    shares = (unit(replicates[..., None]) * unit(means)).sum(-2) ** 2 + 1e-30
    return shares.sum(-1) ** 2 / (shares**2).sum(-1)


def _as_share(found: Estimate, trials: int) -> Estimate:
    """Within 0 and 1. Where all trials agree no resample differs, so Wilson's bounds take over."""
    value, doubt = found.value, Z**2 / (trials + Z**2)
    low = np.clip(found.low, 0, value * (1 - doubt))
    return Estimate(value, low, np.clip(found.high, value + (1 - value) * doubt, 1))


def _restored(x: Any) -> Any:
    return np.where(x < -((-BOTTOM) ** 0.5), -np.inf, x)[()]
