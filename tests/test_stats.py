"""Statistics and summaries, on made-up results whose answers can be worked out by hand."""

import statistics

import intervals
import numpy as np
import pytest
import scipy
from experiments import NAN, made_up
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl import InputError, stats


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert stats.iqm([1000, 3, 1, 5, -1000, 4, 8, 9]).value == (3 + 4 + 5 + 8) / 4
    assert stats.iqm([[1, 2, 4, 9], [0, 0, 0, 1]]).value.tolist() == [3, 0]
    assert str(stats.iqm([7])) == "7"
    assert str(stats.iqm([7, 7, 7])) == "7 [7, 7]"


def test_its_interval_is_as_wide_as_theory_says():
    # On a uniform distribution, the variance of the interquartile mean is 1 / 6n.
    value, low, high = stats.iqm(np.linspace(0, 1, 600))
    np.testing.assert_allclose([value - low, high - value], 1.96 / 60, rtol=0.1)


def test_the_probability_of_improvement_counts_pairs_and_halves_ties():
    value, low, high = stats.probability_of_improvement([1, 2, 3], [2, 0])
    assert value == (1 + 1.5 + 2) / 6
    assert low < value < high <= 1
    sure = stats.probability_of_improvement([5, 6], [1, 2, 3])
    np.testing.assert_allclose(sure, [1, 0.3424, 1], atol=1e-4)  # Wilson's bound for 2 of 2


def test_a_performance_profile_is_the_share_strictly_above():
    value, low, high = stats.performance_profile([1, 2, 2, 4], [0, 2, 4])
    assert value.tolist() == [1, 0.25, 0]
    np.testing.assert_allclose([low, high], [[0.5101, 0, 0], [1, 1, 0.4899]], atol=1e-4)


@pytest.mark.parametrize("scores", [[], [1, NAN], 3])
def test_scores_that_are_missing_are_refused_and_not_dropped(scores):
    with pytest.raises(InputError, match="finite scores"):
        stats.iqm(scores)


def test_a_diverged_run_ranks_last_and_borrows_no_score():
    result = made_up([10, NAN, 2, 4], [{"gamma": 0.999999}, {"gamma": 1.0}])
    assert result.scores().tolist() == [10, -np.inf, 2, 4]
    assert result.table()[["runs", "diverged", "iqm"]].values.tolist() == [
        [2, 1, -np.inf],
        [2, 0, 3],
    ]
    assert result.steps_to(4).tolist() == [100, np.inf, np.inf, 200]
    assert "1 of 4 runs diverged, and rank below all others" in result.summary()
    assert "inf" not in result.summary()
    assert str(stats.iqm([-np.inf, 2, 4, 8])).startswith(
        "3 [-inf, "
    )  # it is in the quarter left out
    assert "0.999999" in result.summary()
    assert "2 of 2 runs diverged, so there is no score" in made_up([NAN, NAN]).summary()


def test_without_evaluation_the_last_training_return_is_the_score():
    result = made_up([10, 20], eval_episodes=0)
    result.runs["final_return"] = NAN
    result.curves.loc[3, "train_return"] = NAN  # no episode ended in that point
    assert result.scores().tolist() == [10, 10]
    assert "evaluation is off" in result.summary()


def test_a_comparison_ranks_diverged_runs_below_all():
    table = jaxrl.compare({"a": made_up([1, 2, 6]), "b": made_up([NAN, 8, 12])}, threshold=6)
    assert table["iqm"].tolist() == [3, -np.inf]
    assert table["p_better"][1] == (0 + 3 + 3) / 9
    assert table[["diverged", "reached"]].values.tolist() == [[0, 1], [1, 2]]
    assert table["median_steps"].tolist() == [np.inf, 200]


@pytest.mark.parametrize(
    "other", [{"env": "Other"}, {"published_protocol": True}, {"eval_episodes": 0}]
)
def test_scores_that_measure_different_things_do_not_compare(other):
    with pytest.raises(InputError, match="do not compare"):
        jaxrl.compare({"a": made_up([1, 2]), "b": made_up([1, 2], **other)})


def test_a_mean_of_few_runs_gets_students_interval():
    scores = np.array([[0.0, 1, 2, 3, 4, 5]])
    expected = scipy.stats.t.interval(0.95, 5, scores.mean(), scipy.stats.sem(scores[0]))
    np.testing.assert_allclose(stats.aggregate(scores, "mean")[1:], expected, atol=0.1)


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(1, 6))
def test_aggregates_equal_an_independent_computation(seed, tasks, runs):
    ours, theirs = np.random.default_rng(seed).integers(-2, 9, (2, tasks, runs)) / 4
    means = [statistics.fmean(row) for row in ours]
    expected = {
        "iqm": scipy.stats.trim_mean(ours.ravel(), 0.25),
        "mean": statistics.fmean(means),
        "median": statistics.median(means),
        "optimality_gap": statistics.fmean(max(0, 1 - x) for x in ours.flat),
    }
    assert {name: stats.aggregate(ours, name, 0).value for name in expected} == pytest.approx(
        expected
    )
    wins = [
        scipy.stats.mannwhitneyu(*pair).statistic / runs**2
        for pair in zip(ours, theirs, strict=True)
    ]
    assert stats.probability_of_improvement(ours, theirs).value == pytest.approx(np.mean(wins))
    assert stats.performance_profile(ours, 1).value == pytest.approx(
        sum(x > 1 for x in ours.flat) / ours.size
    )


def test_differences_between_tasks_are_not_noise():
    scores = np.arange(4)[:, None] + np.linspace(0, 0.03, 10)
    assert np.ptp(stats.aggregate(scores)) < 0.02 and np.ptp(stats.iqm(scores.ravel())) > 0.5


@pytest.mark.parametrize("tasks", [1, 5])
def test_three_runs_are_covered_where_percentiles_are_not(tasks):
    ours, percentile = intervals.coverage("normal", tasks, 3, repeats=300)
    assert 0.9 < ours < 0.99 and percentile < 0.85
