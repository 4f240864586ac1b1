"""`jaxrl bench`: its counts, its files and its comparison."""

import copy
import json
from pathlib import Path

import learning
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.bench import measure, report
from jaxrl.bench.workloads import WORKLOADS, matrix_flops
from jaxrl.cli.main import main


def test_flops_match_a_count_by_hand():
    dense = 2 * (4 * 120 + 120 * 84 + 84 * 2)
    conv = 2 * 64 * 36 * 16
    image = conv + 2 * (1024 * 128 + 128 * 3)
    first = 2 * 20 * 20 * 256 * 32
    screen = first + 2 * (9 * 9 * 512 * 64 + 7 * 7 * 576 * 64 + 3136 * 512 + 512 * 3)
    actor, critic = (2 * (4 * 64 + 64 * 64 + 64 * outputs) for outputs in (2, 1))
    expected = {
        "atari": 4 * screen + 32 * (4 * screen - first),
        "ppo": 512 * (actor + 2 * critic + 4 * (3 * (actor + critic) - 2 * 2 * 4 * 64)),
        "cartpole": 10 * dense + 128 * (4 * dense - 2 * 4 * 120),
        "minatar": 4 * image + 32 * (4 * image - conv),
    }
    counted = {k: matrix_flops(jaxrl.env_spec(x.env), x.config) for k, x in WORKLOADS.items()}
    assert counted == expected


def test_the_workloads_are_those_that_peers_are_given(monkeypatch):
    # Peers cannot import jaxrl, so theirs are written down apart.
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from contenders import jaxrl_train, workloads

    for name in "cartpole", "minatar", "ppo":
        ours, theirs = WORKLOADS[name], workloads.WORKLOADS[name]
        assert (ours.env, ours.config) == (theirs.env, jaxrl_train.make_config(theirs))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "a.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measure, "ENV_COUNTS", ())
        assert (
            main(["bench", "cartpole", "--out", str(path), "--repeats", "1", "--scale", "0.01"])
            == 0
        )
    return path


@pytest.mark.long
def test_the_report_counts_the_work_that_was_done(saved):
    found = json.loads(saved.read_text())
    assert saved.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert found["versions"].keys() >= {"jax", "jaxrl"}
    assert tuple(found["phases"]["cartpole"]) == measure.PHASES
    row = found["throughput"][0]
    # An iteration is 10 steps and one update. The 1,000 steps of warm-up do not count.
    ratio = row["steps_per_second"]["median"] / row["updates_per_second"]["median"]
    assert ratio == pytest.approx(10)
    assert row["peak_bytes"] > 10_000 * 42  # the replay ring alone


@pytest.mark.long
def test_a_report_of_format_1_opens_without_its_warm_up_steps(saved, capsys):
    path = Path(__file__).parent / "data" / "0.2.0" / "bench.json"
    stored, opened = json.loads(path.read_text())["throughput"][0], report.read(path)
    speed = opened["throughput"][0]["steps_per_second"]["median"]
    assert speed == pytest.approx(stored["steps_per_second"]["median"] * 310 / 1310)
    assert main(["bench", "--compare", str(path), str(saved)]) == 0
    assert "with each run's start in its time" in capsys.readouterr().out
    assert report.draw(opened).axes


@pytest.mark.long
def test_compare_gives_the_ratio_of_speeds(saved, tmp_path, capsys):
    faster = copy.deepcopy(json.loads(saved.read_text()))
    for row in faster["throughput"]:
        row["steps_per_second"] = {k: 3 * x for k, x in row["steps_per_second"].items()}
    (tmp_path / "b.json").write_text(json.dumps(faster))
    assert main(["bench", "--compare", str(saved), str(tmp_path / "b.json")]) == 0
    assert capsys.readouterr().out.count(" 3.00") == len(faster["throughput"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["minatr"], "Did you mean 'minatar'"),
        (["--repeats", "0"], "--repeats must be at least 1"),
        (["--out", "taken.json"], "exists already"),
        (["--compare", "taken.json", "taken.json"], "Cannot read taken.json"),
    ],
)
def test_bad_input_is_refused_before_timing(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.json").write_text("[]")
    assert main(["bench", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert (tmp_path / "taken.json").read_text() == "[]"


def test_training_returns_weigh_each_late_episode_alike():
    curves = pd.DataFrame(
        {
            "run": 0,
            "step": [50, 96, 98, 100],
            "episodes": [10, 11, 11, 14],
            "train_return": [1, 20, np.nan, 60],
        }
    )
    assert learning.training_returns(curves).tolist() == [(20 + 3 * 60) / 4]
