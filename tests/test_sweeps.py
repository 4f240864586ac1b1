"""Sweeps: what shares a program, how runs are labelled, and what comes out of one."""

import jax
import numpy as np
import pytest
from experiments import DQN, TABULAR, assert_same_result, train
from probes import assert_same, only_on_cpu

import jaxrl
from jaxrl import InputError, dqn
from jaxrl.experiment.planning import make_plan
from jaxrl.runtime import programs


@pytest.fixture(scope="module")
def grid():
    sweep = {"learning_rate": [0, 0.01], "env.max_steps_in_episode": [3, 5]}
    return train(DQN, seeds=[7, 2], sweep=sweep)


def test_a_grid_is_labelled_by_setting_and_then_by_seed(grid):
    assert grid.runs["run"].tolist() == list(range(8))
    assert grid.runs["seed"].tolist() == [7, 2] * 4
    assert grid.runs["learning_rate"].tolist() == [0] * 4 + [0.01] * 4
    assert grid.runs["env.max_steps_in_episode"].tolist() == [3, 3, 5, 5] * 2
    assert (grid.steps, grid.updates) == (400, (400 - 16) // 4)
    assert grid.curves["step"][grid.curves["run"] == 5].tolist() == [
        *(52, 100, 152, 200, 252, 300, 352, 400)  # the first multiple of num_envs from each point
    ]


def test_each_run_trains_and_is_scored_with_its_own_environment(grid):
    limits = [3, 3, 5, 5] * 2  # no pole falls that soon, so the limit is the return
    assert grid.runs["final_return"].tolist() == limits
    assert grid.curves.groupby("run")["train_return"].mean().tolist() == limits
    assert grid.curves.groupby("run")["episodes"].last().tolist() == [132, 132, 80, 80] * 2
    assert grid.table()["iqm"].tolist() == [3, 5, 3, 5]
    assert [grid.evaluate(run, episodes=2)["eval_return"] for run in (1, 2)] == [3, 5]


def test_a_swept_run_is_the_run_trained_alone(grid):
    env = jaxrl.make_env("CartPole-v1", {"max_steps_in_episode": 5})
    alone = train(DQN, env=env, config=DQN["config"].replace(learning_rate=0.01), seeds=[2])
    assert grid.config(7) == alone.config(0)
    assert_same(grid.state(7), alone.state(0))
    assert_same(grid.state(1).params, grid.state(3).params)  # with no learning, only seeds matter
    assert not np.array_equal(*(jax.tree.leaves(grid.state(run).params)[-1] for run in (3, 7)))


def test_a_policy_follows_its_own_runs_values(grid):
    obs = np.random.default_rng(0).normal(size=(64, 4)).astype("f4")
    actions = jax.jit(jax.vmap(grid.policy(6), (None, 0)))(jax.random.key(0), obs)
    values = jax.jit(dqn.q_values)(grid.state(6), obs, grid.config(6))
    assert_same(actions, np.argmax(values, 1))
    with pytest.raises(InputError, match="no run 8"):
        grid.policy(8)


@only_on_cpu  # an accelerator compiles for each number of runs
def test_a_list_of_numbers_compiles_nothing_new_and_is_labelled_in_full(grid):
    compiled = programs._compiled.cache_info().misses
    result = train(DQN, sweep=[{"gamma": 0.5}, {"tau": 0.25, "env.gravity": 3.7}])
    assert programs._compiled.cache_info().misses == compiled
    assert result.runs[result.swept].to_dict("records") == [
        {"gamma": 0.5, "tau": 1.0, "env.gravity": 9.8},
        {"gamma": 0.99, "tau": 0.25, "env.gravity": 3.7},
    ]


def test_static_values_are_grouped_and_come_back_in_order(tmp_path):
    sweep = {"gamma": [0.5, 1], "double": [False, True]}
    plan = make_plan(TABULAR["env"], TABULAR["config"], 1, sweep, 200)
    assert [[member.run for member in group] for group in plan.groups()] == [[0, 2], [1, 3]]
    result = train(TABULAR, sweep=sweep, out=tmp_path)
    assert result.runs["double"].tolist() == [False, True, False, True]
    assert [len(result.state(run).estimates) for run in range(4)] == [1, 2, 1, 2]
    assert_same(result.state(2), train(TABULAR, sweep={"gamma": [1]}).state(0))
    assert_same_result(jaxrl.load(tmp_path), result)


def test_derived_environment_parameters_follow_swept_ones():
    sweep = {"env.masspole": [0.5], "env.length": [2, 4]}
    params = [x.task.params for x in make_plan("CartPole-v1", DQN["config"], 1, sweep, 400).setups]
    assert [(x.total_mass, x.polemass_length) for x in params] == [(1.5, 1), (1.5, 2)]


def test_episodes_are_recorded_one_by_one():
    result = train(TABULAR, sweep={"env.max_steps_in_episode": [1, 2]}, log_every=1, steps=100)
    assert result.episodes["run"].tolist() == [0] * 4 + [1] * 4
    assert result.episodes["episode"].tolist() == [1, 2, 3, 4] * 2
    assert result.episodes["length"].tolist() == [1] * 4 + [2] * 4
    ended = result.curves.dropna(subset="train_return").groupby("run").head(4)
    assert result.episodes["return"].tolist() == ended["train_return"].tolist()


def test_a_diverged_run_is_marked_and_leaves_the_runs_beside_it_untouched(tmp_path):
    result = train(TABULAR, seeds=2, sweep={"learning_rate": [1e30, 0.5]}, out=tmp_path)
    assert result.runs["diverged"].tolist() == [True, True, False, False]
    assert result.runs["final_return"].isna().tolist() == [True, True, False, False]
    assert_same(result.state(3), train(TABULAR, seeds=2).state(1))
    assert "2 of 4 runs diverged" in jaxrl.load(tmp_path).summary()


@pytest.mark.parametrize(
    "sweep, message",
    [
        ({"gama": [0.9]}, "Did you mean 'gamma'"),
        ({"env.gravty": [1]}, "Did you mean 'gravity'"),
        ({"gravity": [1]}, "Sweep it as env.gravity"),
        ({"steps": [500]}, "steps cannot be swept"),
        ({"gamma": 0.9}, "list of values for gamma"),
        ({"gamma": []}, "list of values for gamma"),
        ({"gamma": [0.9, 2]}, "gamma must be between"),
        ({"gamma": [1, 1.0]}, "count twice"),
        ([{}, {"gamma": 0.99}], "count twice"),
        ([0.9], "sweep must map"),
        ({"gamma": np.linspace(0, 1, 1001), "tau": np.linspace(0, 1, 1000)}, "at most 1,000,000"),
    ],
)
def test_a_bad_sweep_is_refused(sweep, message):
    with pytest.raises(InputError, match=message):
        train(DQN, sweep=sweep)


@only_on_cpu
def test_the_summary_names_a_swept_setting_that_changed_nothing():
    sweep = {"priority_exponent": [0.3, 0.9], "gamma": [0.5, 0.9]}  # without `prioritized`
    assert "sweeping priority_exponent changed no" in train(DQN, seeds=2, sweep=sweep).summary()
    for sweep in {"gamma": [0.5, 0.9]}, {"gamma": [0.5]}, None:
        assert "changed no" not in train(DQN, seeds=2, sweep=sweep).summary()
