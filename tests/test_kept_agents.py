"""Keeping evaluated agents, and starting from them."""

import shutil

import numpy as np
import pytest
from experiments import DQN, assert_same_result, train
from probes import assert_same

import jaxrl
from jaxrl import InputError
from jaxrl.cli.main import main

EVALUATED = {**DQN, "seeds": 4, "eval_every": 50}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    out = tmp_path_factory.mktemp("all")
    train(EVALUATED, keep_agents="all", out=out)
    return out, jaxrl.load(out)


def test_all_agents_are_those_of_the_shorter_runs(everything):
    assert_same(everything[1].state(2, step=100), train(EVALUATED, steps=100).state(2))
    assert_same_result(everything[1], train(EVALUATED))
    with pytest.raises(InputError, match="No agent of step 101"):
        everything[1].state(0, step=101)


def test_the_best_agent_is_kept_through_a_stop_and_scored_on_new_episodes(everything, tmp_path):
    def interrupt(now):
        if now.steps_done >= 4 * 250:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(EVALUATED, keep_agents="best", out=tmp_path, callback=interrupt)
    result = jaxrl.resume(tmp_path, progress=False)
    assert_same_result(jaxrl.load(tmp_path), train(EVALUATED, keep_agents="best"))
    scores = result.curves.dropna(subset="eval_return")[::-1]  # the later of equals
    best = scores.loc[scores.groupby("run")["eval_return"].idxmax()]
    steps = result.runs["kept_step"]
    assert (np.ceil(steps / 4) * 4).tolist() == best["step"].tolist()  # whole iterations
    assert steps.min() < 400
    for run, step in steps.items():
        assert_same(result.state(run), everything[1].state(run, step))
    assert result.runs["final_return"].tolist() != best["eval_return"].tolist()


def test_each_run_starts_from_its_own_with_its_schedules_restarted(everything):
    env = jaxrl.make_env("CartPole-v1", {"gravity": 2.0, "x_threshold": 5.0})
    frozen = {
        "env": env,
        "config": DQN["config"].replace(learning_rate=0),
        "steps": 100,
        "seeds": 3,
    }
    for source, origins in (everything[1], [0, 1, 2]), (everything[1].state(3), [3, 3, 3]):
        result = train(DQN, start_from=source, **frozen)
        for run, origin in enumerate(origins):
            assert_same(result.state(run).params, everything[1].state(origin).params)
        assert (result.state(0).updates, result.curves["epsilon"][0] > 0.8) == (21, True)


def test_a_fine_tuning_needs_its_source_no_longer(everything, tmp_path):
    source = shutil.copytree(everything[0], tmp_path / "source")
    flags = "--config", source / "config.toml", "--start-from", source, "--out", tmp_path / "new"
    assert main(["train", *map(str, flags), "--keep-agents", "last", "--quiet"]) == 0
    expected = train(EVALUATED, start_from=everything[1])
    shutil.rmtree(source), shutil.rmtree(tmp_path / "new/waves/0000")
    assert_same_result(jaxrl.resume(tmp_path / "new", progress=False), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seeds": 5}, "has no run 4"),
        ({"config": DQN["config"].replace(rescale_obs=True)}, "trained with rescale_obs=False"),
        ({"env": "Acrobot-v1"}, "start_from was saved with another env"),
        ({"start_from": 3}, "must be a result"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(changes, message, everything, tmp_path):
    with pytest.raises(InputError, match=message):
        train(DQN, out=tmp_path / "new", **{"start_from": everything[0], **changes})
    assert not (tmp_path / "new").exists()
