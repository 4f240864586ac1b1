"""`jaxrl bench`: its counts, its files and its comparison."""

import copy
import json
from pathlib import Path

import pytest

import jaxrl
from jaxrl.bench import measure
from jaxrl.bench.workloads import WORKLOADS, matrix_flops
from jaxrl.cli.main import main


def test_flops_match_a_count_by_hand():
    dense = 2 * (4 * 120 + 120 * 84 + 84 * 2)
    conv = 2 * 64 * 36 * 16
    image = conv + 2 * (1024 * 128 + 128 * 3)
    expected = {
        "cartpole": 10 * dense + 128 * (4 * dense - 2 * 4 * 120),
        "minatar": 4 * image + 32 * (4 * image - conv),
    }
    counted = {k: matrix_flops(jaxrl.env_spec(x.env), x.config) for k, x in WORKLOADS.items()}
    assert counted == expected


def test_the_workloads_are_those_that_peers_are_given(monkeypatch):
    # Peers cannot import jaxrl, so theirs are written down apart.
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from contenders import jaxrl_train, workloads

    for name, ours in WORKLOADS.items():
        theirs = workloads.WORKLOADS[name]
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


def test_the_report_counts_the_work_that_was_done(saved):
    report = json.loads(saved.read_text())
    assert saved.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert report["versions"].keys() >= {"jax", "jaxrl"}
    assert tuple(report["phases"]["cartpole"]) == measure.PHASES
    row = report["throughput"][0]
    # 1,000 steps of warm-up, then 31 iterations of 10 steps and one update.
    assert row["steps_per_second"]["median"] / row["updates_per_second"]["median"] == pytest.approx(
        1310 / 31
    )
    assert row["peak_bytes"] > 10_000 * 42  # the replay ring alone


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
