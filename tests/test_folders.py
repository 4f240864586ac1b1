"""Run folders: what they hold, and how they fail."""

import csv
import json
import pickle
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from experiments import TABULAR, assert_same_result, train
from probes import assert_close, assert_same

import jaxrl
from jaxrl import InputError, StorageError, presets, q_learning
from jaxrl.experiment import manifests
from jaxrl.experiment.planning import make_plan
from jaxrl.runtime import placement
from jaxrl.storage import arrays, checkpoints, folder

LAST, EARLIER = "waves/0000/0000000200", "waves/0000/0000000100"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("original")
    train(TABULAR, seeds=2, sweep={"gamma": [0.5, 1]}, steps=100, out=out)
    return out, jaxrl.resume(out, 200, progress=False)


@pytest.fixture
def out(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def contents(out):
    return {x: x.read_bytes() for x in out.rglob("*") if x.is_file() and x.name != "lock"}


def flip(path):
    """Change one bit in the largest file at or under a path."""
    file = max(contents(path) or [path], key=lambda x: x.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_a_folder_holds_plain_tables_and_says_what_made_it(out, original):
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["format"], manifest["backend"]) == (2, jax.default_backend())
    assert manifest["versions"]["jax"] == jax.__version__
    pd.testing.assert_frame_equal(pd.read_csv(out / "runs.csv"), original[1].runs)
    assert_same_result(jaxrl.load(out), original[1])


def test_resuming_a_finished_folder_compiles_and_trains_nothing(out, original, monkeypatch):
    monkeypatch.delattr(placement, "place")
    assert_same_result(jaxrl.resume(out, progress=False), original[1])


@pytest.mark.parametrize("name", ["dqn[64,64]", "a\\b", "c*?%20# č"])
def test_any_path_holds_a_run(name, original, tmp_path):
    train(TABULAR, seeds=2, sweep={"gamma": [0.5, 1]}, steps=100, out=tmp_path / name)
    jaxrl.resume(tmp_path / name, 200, progress=False)
    assert_same_result(jaxrl.load(tmp_path / name), original[1])
    assert [x.name for x in tmp_path.iterdir()] == [name]


def test_any_state_is_stored_whole(tmp_path):
    state = {
        "file": np.ones((1, 2), jax.numpy.bfloat16),
        "a.b": np.zeros(1),
        "a": {"b": np.ones(1)},
    }
    arrays.save(tmp_path / "agents.npz", checkpoints.named(state))
    assert_same(
        checkpoints.fitted(
            tmp_path, checkpoints.read_agents(tmp_path), jax.tree.map(lambda x: x[0], state)
        ),
        state,
    )


def test_nothing_is_ever_overwritten(out):
    before = contents(out)
    for path in (out, out / "waves", out / "runs.csv"):
        with pytest.raises(InputError, match="already exists"):
            train(TABULAR, out=path)
    with pytest.raises(StorageError, match="Cannot write"):
        train(TABULAR, out=out / "runs.csv" / "below")
    assert contents(out) == before


def test_a_second_writer_is_refused_and_a_reader_is_not(out):
    seen = []

    def intrude(now):
        with pytest.raises(InputError, match="Another process is writing"):
            jaxrl.resume(out)
        seen.append(jaxrl.load(out).steps)

    jaxrl.resume(out, 201, progress=False, callback=intrude)
    assert seen == [200]


def test_a_full_disk_leaves_the_last_checkpoint(out, original):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so writes fail, as on a full disk

    def fill(now):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))

    try:
        with pytest.raises(StorageError, match=r"Cannot write the checkpoint.*free some space"):
            jaxrl.resume(out, 300, progress=False, callback=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(out.rglob("*.partial"))
    assert_same(jaxrl.load(out).state(3), original[1].state(3))
    longer = train(TABULAR, seeds=2, sweep={"gamma": [0.5, 1]}, steps=300)
    assert_same_result(jaxrl.resume(out, progress=False), longer)


@pytest.mark.parametrize("part", ["agents.npz", "loop.npz", "curves.csv", "checkpoint.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(out, original, part):
    flip(out / LAST / part)
    with pytest.warns(UserWarning, match="0000000200 is damaged"):
        assert_same_result(jaxrl.resume(out, progress=False), original[1])
    assert_same_result(jaxrl.load(out), original[1])


def test_with_no_good_checkpoint_the_remedy_in_the_message_works(out, original):
    flip(out / LAST / "loop.npz"), flip(out / EARLIER / "loop.npz")
    with pytest.warns(UserWarning), pytest.raises(StorageError, match=r"delete .*0000 and resume"):
        jaxrl.resume(out, progress=False)
    shutil.rmtree(out / "waves/0000")
    assert_same_result(jaxrl.resume(out, progress=False), original[1])


def test_an_older_or_damaged_agent_never_stands_in_for_the_final_one(out):
    flip(out / LAST / "agents.npz")
    with pytest.raises(StorageError, match="is damaged"):
        jaxrl.load(out).state(0)
    shutil.rmtree(out / LAST)
    with pytest.raises(InputError, match="agent is gone"):
        jaxrl.load(out).state(0)


def test_tables_open_without_checkpoints_and_are_then_left_alone(out, original):
    shutil.rmtree(out / "waves")
    before = contents(out)
    assert jaxrl.load(out).summary() == original[1].summary()
    with pytest.raises(InputError, match="can only be loaded"):
        jaxrl.resume(out, 300)
    assert contents(out) == before


def test_changed_tables_are_noticed_and_written_again(out, original):
    pd.read_csv(out / "runs.csv").head(3).to_csv(out / "runs.csv", index=False)
    with pytest.raises(StorageError, match=r"runs\.csv has changed.*jaxrl resume"):
        jaxrl.load(out)
    jaxrl.resume(out, progress=False)
    assert_same_result(jaxrl.load(out), original[1])


@pytest.mark.parametrize(
    "text, message",
    [('{"format": 3}', "format 3.*Upgrade"), ('{"format": 1}', "damaged"), ("{", "damaged")],
)
def test_a_manifest_of_another_format_or_a_broken_one(out, text, message):
    (out / "manifest.json").write_text(text)
    with pytest.raises(StorageError, match=message):
        jaxrl.load(out)


def test_loading_executes_nothing_from_the_folder(out, monkeypatch):
    for name in ("load", "loads"):
        monkeypatch.delattr(pickle, name)
    assert jaxrl.load(out).state(0).steps == 200
    manifest, marker = json.loads((out / "manifest.json").read_text()), out / "marker"
    manifest["experiment"]["config"]["network"] = f"MLP(open({str(marker)!r}, 'w'))"
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="Unknown network 'open'"):
        jaxrl.load(out).state(0)
    assert not marker.exists()


def test_a_setting_that_a_folder_lacks_takes_its_default_and_not_the_preset(out, monkeypatch):
    manifest = folder.read_manifest(out)
    del manifest["experiment"]["config"]["double"], manifest["experiment"]["memory_gib"]
    monkeypatch.setattr(presets, "_table", lambda *_: ("a new preset", {"double": True}))
    assert manifests.replan(manifest, None, None, None).config == TABULAR["config"]


def test_a_subclass_of_a_config_counts_as_code():
    class Mine(q_learning.Config):
        pass

    manifest = manifests.describe(make_plan(TABULAR["env"], Mine(), steps=10))
    with pytest.raises(InputError, match="pass the same config="):
        manifests.replan(manifest, None, None, None)


def test_text_in_a_table_is_no_formula_and_keeps_its_cell(original, tmp_path):
    runs = pd.DataFrame({"label": ["=1+1", "-x", 'a, "b"\nč', -1.5]})
    checkpoints.write_tables(tmp_path, original[1].tables._replace(runs=runs))
    with (tmp_path / "runs.csv").open(newline="", encoding="utf-8") as file:
        assert [*csv.reader(file)] == [["label"], ["'=1+1"], ["'-x"], ['a, "b"\nč'], ["-1.5"]]


def test_a_folder_of_format_1_opens_whole_and_resumes(tmp_path):
    out = shutil.copytree(Path(__file__).parent / "data/format1", tmp_path / "run")
    old = jaxrl.load(out)
    assert old.runs[["seed", "gamma", "steps"]].values.tolist() == [
        [seed, gamma, 100] for gamma in (0.5, 1) for seed in (0, 1)
    ]
    assert (len(old.curves), len(old.episodes), old.state(3).steps) == (8, 16, 100)
    values = jax.tree.leaves(old.state(3).estimates)[0]
    assert values.min() <= -50  # half of a fall from the cliff

    with pytest.warns(match=r"trained with jaxrl 0\.1\.0"):
        new = jaxrl.resume(out, 150, progress=False)
    assert new.runs["updates"].tolist() == [150] * 4
    assert_close(new.curves["loss"][new.curves["step"] <= 100].values, old.curves["loss"].values)
    assert new.curves["episodes"].iloc[-1] >= 150 // 20
