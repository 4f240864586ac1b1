"""Feedback while training."""

import struct
import sys

import pandas as pd
import pytest
from experiments import TABULAR, train
from tensorboardX.proto.event_pb2 import Event

import jaxrl
from jaxrl.runtime import execute


def test_progress_in_words():
    now = jaxrl.Progress(250_000, 1_000_000, 10_000, 12.5, pd.DataFrame)
    assert str(now) == " 25%  return 12.5  10,000 steps/s  0:01:15 left"


def test_off_a_terminal_there_are_a_few_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(execute, "CHUNK_SECONDS", 0)
    train(TABULAR, steps=20, progress=True)
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err, "\r" in err) == ("", False, False)
    assert len(err.splitlines()) < 5
    assert err.splitlines()[-1].startswith("100%  return -")
    train(TABULAR)
    assert capsys.readouterr() == ("", "")


def test_on_a_terminal_there_is_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    train(TABULAR, progress=True)
    out, err = capsys.readouterr()
    assert (out, "━" in err, "100%" in err, "steps/s" in err) == ("", True, True, True)


def test_a_callback_gets_each_row_once_and_counts_over_all_runs():
    seen = []

    def record(now):
        seen.append((now.steps_done, now.steps_total, now.curves, now.recent_return))

    result = train(TABULAR, seeds=3, eval_every=100, callback=record)
    done, totals, curves, returns = zip(*seen, strict=True)
    assert (list(done), done[-1], set(totals)) == (sorted(set(done)), 600, {600})
    rows = pd.concat(x for x in curves if len(x)).sort_values(["run", "step"], ignore_index=True)
    pd.testing.assert_frame_equal(rows, result.curves, check_like=True)
    # Every episode lasts 20 steps, so the last two points have 2 and 3 of them.
    by_step = result.curves.groupby("step")["train_return"].mean()
    assert returns[-1] == pytest.approx((2 * by_step[150] + 3 * by_step[200]) / 5)


def test_tensorboard_gets_the_curves_even_inside_the_run_folder(tmp_path):
    result = train(TABULAR, seeds=2, out=tmp_path, callback=jaxrl.tensorboard(tmp_path / "board"))
    (file,) = (tmp_path / "board").iterdir()
    data, logged = file.read_bytes(), {}
    while data:  # records of a length, its checksum, an event and its checksum
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            logged.setdefault(value.tag, {})[event.step] = value.simple_value
    assert logged["loss/run_1"] == result.curves.query("run == 1").set_index("step").loss.to_dict()
    assert logged["eval_return/run_0"] == {200: result.runs["final_return"][0]}
