"""Statistics and summaries, on made-up results whose answers can be worked out by hand."""

import numpy as np
import pytest
from experiments import NAN, made_up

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
    assert stats.probability_of_improvement([5, 6], [1, 2, 3]) == (1, 1, 1)


def test_a_performance_profile_is_the_share_strictly_above():
    value, low, high = stats.performance_profile([1, 2, 2, 4], [0, 2, 4])
    assert (value.tolist(), low.tolist(), high.tolist()) == ([1, 0.25, 0], [1, 0, 0], [1, 0.75, 0])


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
    assert (
        str(jaxrl.stats.iqm([-np.inf, 2, 4, 8])) == "3 [-inf, 8]"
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
