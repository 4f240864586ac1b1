"""How often the 95% intervals really hold the true value, beside plain percentile intervals.

python benchmarks/intervals.py [--repeats 1000]
"""

import argparse

import numpy as np

from jaxrl import stats

RESAMPLES = 500
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(0, 0.8, size),
    "a quarter fail": lambda rng, size: rng.normal(0, 0.1, size) + (rng.random(size) > 0.25),
}


def draw(rng, shape, tasks, runs):
    """Tasks differ in their level and in their spread."""
    level, spread = np.linspace(0, 1, tasks), np.geomspace(0.1, 0.5, tasks)
    return level[:, None] + spread[:, None] * SHAPES[shape](rng, (tasks, runs))


def percentile_interval(rng, scores, statistic):
    rows = rng.integers(scores.shape[1], size=(RESAMPLES, *scores.shape))
    resampled = np.take_along_axis(scores[None], rows, -1)
    return np.percentile(stats.aggregate(resampled, statistic, 0).value, [2.5, 97.5])


def coverage(shape, tasks, runs, statistic="iqm", repeats=1_000):
    """Ours, and the percentile interval's."""
    rng = np.random.default_rng(0)
    truth = stats.aggregate(draw(rng, shape, tasks, 200_000), statistic, 0).value
    hits = []
    for _ in range(repeats):
        scores = draw(rng, shape, tasks, runs)
        both = (
            stats.aggregate(scores, statistic, RESAMPLES)[1:],
            percentile_interval(rng, scores, statistic),
        )
        hits.append([low <= truth <= high for low, high in both])
    return np.mean(hits, 0)


def improvement_coverage(tasks, runs, repeats):
    rng, truth = np.random.default_rng(0), 0.7602  # Φ(1/√2)
    pairs = rng.normal(size=(repeats, 2, tasks, runs))
    found = (stats.probability_of_improvement(x + 1, y) for x, y in pairs)
    return np.mean([one.low <= truth <= one.high for one in found])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1_000)
    repeats, counts = parser.parse_args().repeats, (3, 5, 10, 30)
    print(f"| statistic | tasks | scores | {' | '.join(f'{n} runs' for n in counts)} |")
    rows = [("iqm", tasks, shape) for tasks in (1, 5) for shape in SHAPES]
    rows += [(name, 5, "skewed") for name in ("mean", "median", "optimality_gap")]
    for statistic, tasks, shape in rows:
        cells = (
            "{:.0%} ({:.0%})".format(*coverage(shape, tasks, n, statistic, repeats)) for n in counts
        )
        print(f"| {statistic} | {tasks} | {shape} | {' | '.join(cells)} |", flush=True)
    for tasks in (1, 5):
        cells = (f"{improvement_coverage(tasks, n, repeats // 4):.0%}" for n in counts)
        print(f"| improvement | {tasks} | normal | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
