"""Statistics over runs, after Agarwal et al. (2021). Intervals are 95% percentile bootstraps.

A diverged run scores minus infinity. So does a statistic or a bound that its score would enter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy  # its submodules load on first use
from numpy.typing import ArrayLike

from jaxrl.errors import InputError

RESAMPLES = 2_000
BOTTOM = -1e100  # stands in for minus infinity, which sums and interpolation would turn into NaN


class Estimate(NamedTuple):
    """A statistic and its interval, which is NaN for a single run or with no resamples."""

    value: Any
    low: Any
    high: Any

    def __str__(self) -> str:
        if np.ndim(self.value):
            return "\n".join(str(Estimate(*one)) for one in zip(*self, strict=True))
        if self.value == -np.inf:
            return "diverged"
        interval = "" if np.isnan(self.low) else f" [{self.low:.4g}, {self.high:.4g}]"
        return f"{self.value:.4g}{interval}"


def iqm(scores: ArrayLike, resamples: int = RESAMPLES) -> Estimate:
    """The mean of the middle half of the runs, which lie along the last axis."""
    return _bootstrap(lambda x, axis: scipy.stats.trim_mean(x, 0.25, axis), resamples, scores)


def iqm_or_nan(scores: ArrayLike) -> Estimate:
    """`iqm`, or NaN where a run has no score at all, as when no episode ended."""
    return iqm(scores) if np.all(np.less(scores, np.inf)) else Estimate(np.nan, np.nan, np.nan)


def probability_of_improvement(scores: ArrayLike, baseline: ArrayLike) -> Estimate:
    """The chance that a run from `scores` beats one from `baseline`. Ties count half."""

    def wins(x: np.ndarray, y: np.ndarray, axis: int) -> np.ndarray:
        n, m = x.shape[axis], y.shape[axis]
        ranks = scipy.stats.rankdata(np.concatenate([x, y], axis), axis=axis)
        return (ranks[..., :n].sum(axis) - n * (n + 1) / 2) / (n * m)

    return _bootstrap(wins, RESAMPLES, scores, baseline)


def performance_profile(scores: ArrayLike, thresholds: ArrayLike) -> Estimate:
    """For each threshold, the share of runs that score above it."""
    above = _checked(scores) > np.asarray(thresholds)[..., None]
    return _bootstrap(np.mean, RESAMPLES, above)


def _checked(scores: ArrayLike) -> np.ndarray:
    values = np.asarray(scores, float)
    if not values.size or not values.ndim or not np.all(values < np.inf):
        raise InputError("Statistics need a list of finite scores, as result.scores() gives.")
    return np.maximum(values, BOTTOM)


def _bootstrap(statistic: Callable[..., Any], resamples: int, *samples: ArrayLike) -> Estimate:
    arrays = [_checked(sample) for sample in samples]
    value = _restored(statistic(*arrays, axis=-1))
    if not resamples or min(array.shape[-1] for array in arrays) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    interval = scipy.stats.bootstrap(
        arrays,
        statistic,
        n_resamples=resamples,
        batch=max(1, 2**22 // sum(array.size for array in arrays)),
        axis=-1,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, _restored(interval.low), _restored(interval.high))


def _restored(x: Any) -> Any:
    return np.where(x < -((-BOTTOM) ** 0.5), -np.inf, x)[()]
