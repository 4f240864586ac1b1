"""Weights & Biases, in its offline mode."""

import json

import pandas as pd
import pytest
import wandb
from experiments import TABULAR, train
from wandb.proto import wandb_internal_pb2

import jaxrl


def records(path):
    """The file and each record have a header of 7 bytes, so long as it is under one block."""
    data = path.read_bytes()[7:]
    assert len(data) < 2**15 - 7
    while size := int.from_bytes(data[4:6], "little"):
        yield wandb_internal_pb2.Record.FromString(data[7 : 7 + size])
        data = data[7 + size :]


def test_each_run_appears_with_its_config_and_curves(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    try:
        result = train(
            TABULAR, seeds=[7], sweep={"gamma": [0.5, 0.9]}, callback=jaxrl.wandb("cliffs")
        )
    finally:
        wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"), key=lambda x: x.name)
    assert len(files) == 2
    for run, file in enumerate(files):
        kinds = {}
        for record in records(file):
            kinds.setdefault(kind := record.WhichOneof("record_type"), []).append(
                getattr(record, kind)
            )
        config = {x.key: json.loads(x.value_json) for x in kinds["run"][0].config.update}
        expected = {
            "algorithm": "q_learning",
            "seed": 7,
            "gamma": [0.5, 0.9][run],
            "learning_rate": 0.5,
        }
        assert expected.items() <= config.items() and kinds["run"][0].project == "cliffs"
        rows = [
            {x.key or x.nested_key[0]: json.loads(x.value_json) for x in row.item}
            for row in kinds["history"]
        ]
        own = result.curves[result.curves["run"] == run]
        assert [row["_step"] for row in rows] == own["step"].tolist()
        assert [row["loss"] for row in rows] == pytest.approx(own["loss"].tolist())
        assert [x.exit_code for x in kinds["exit"]] == [0]


def test_tensorboard_keeps_every_part_of_a_suite(tmp_path):
    write, curves = (
        jaxrl.tensorboard(tmp_path),
        pd.DataFrame({"run": [0], "step": [5], "loss": [1.0]}),
    )
    for part in "abc":
        write(jaxrl.Progress(1, 1, 1, 0, lambda: curves, part=part))
    written = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert all(f"{part}/loss/run_0".encode() in written for part in "abc")
