"""Waves, devices and processes change where a run goes, and never what it computes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from probes import only_on_cpu
from test_sweeps import DQN, TABULAR, assert_same_result, train

import jaxrl
from jaxrl import InputError
from jaxrl.experiment import placement, programs


def waves(folder):
    return json.loads((folder / "manifest.json").read_text())["waves"]


def python(script, *arguments, **environment):
    """Start a script on the CPU. It can import these tests, and shares a compilation cache."""
    environment |= {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(Path(__file__).parent),
        "JAX_COMPILATION_CACHE_DIR": os.path.join(os.environ["XDG_CACHE_HOME"], "scripts"),
    }
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def finished(process):
    """A process's exit status, output and errors."""
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    return process.returncode, out, err


@only_on_cpu
def test_little_memory_makes_more_waves_and_the_same_results(tmp_path):
    result = train(DQN, seeds=7, memory_gib=1e-4, out=tmp_path)
    assert len(waves(tmp_path)) > 1
    assert [run for wave in waves(tmp_path) for run in wave] == list(range(7))
    assert_same_result(result, train(DQN, seeds=7))


@only_on_cpu
def test_batches_that_runs_do_not_fill(tmp_path, monkeypatch):
    whole = train(TABULAR, seeds=67)
    monkeypatch.setattr(placement, "workers", lambda: 1)
    monkeypatch.setattr(placement, "CPU_WAVE_RUNS_PER_CORE", 1)
    assert_same_result(train(TABULAR, seeds=67, out=tmp_path), whole)
    assert [len(wave) for wave in waves(tmp_path)] == [64, 3]
    alone = train(TABULAR, seeds=[66]).curves
    assert alone["loss"].tolist() == whole.curves["loss"][whole.curves["run"] == 66].tolist()


def test_an_accelerator_takes_even_waves_within_its_memory(monkeypatch):
    class Sized(int):
        def peak_bytes(self):
            return self * 2**20  # far more than a run stores, so the first guess is too wide

    monkeypatch.setattr(placement, "on_cpu", lambda: False)
    monkeypatch.setattr(placement.jax, "local_devices", lambda: ["first", "second"])
    monkeypatch.setattr(programs, "compiled", lambda setup, shape, width, device: Sized(width))
    plan = jaxrl.experiment.plan.make_plan(
        DQN["env"], DQN["config"], 100, steps=400, memory_gib=20 / 1024
    )
    placed = placement.place(plan, plan.members)
    assert (placed.width, placed.wave_runs) == (17, 34)  # 20 fit, so 3 waves on 2 devices


@pytest.mark.parametrize(
    "changes, message",
    [
        (
            {"sweep": {"buffer_size": [128, 10**8]}, "memory_gib": 1},
            r"about 3\.9\d GiB.*buffer_size",
        ),
        ({"sweep": {"network": [jaxrl.MLP((10**6, 10**6))]}}, "GiB.*smaller network"),
        ({"seeds": 10**5, "sweep": {"network": [jaxrl.MLP((2000, 2000))]}}, "100,000 runs need"),
        ({"steps": 2**31, "log_every": None}, "steps must be at most 2,147,483,647"),
        ({"steps": 2**31 - 2, "log_every": None}, "at most 2,147,483,647 steps"),
        ({"steps": 2**30, "log_every": None, "sweep": {"replay_ratio": [4]}}, "and updates"),
    ],
)
def test_what_cannot_fit_is_refused_before_compiling(changes, message, tmp_path, monkeypatch):
    monkeypatch.delattr(programs, "compiled")
    with pytest.raises(InputError, match=message):
        train(DQN, out=tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


JOB = """
import sys, jax
port, index, out = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
import jaxrl
from jaxrl.experiment import folder, wave
from test_sweeps import TABULAR, train

used, advance = set(), wave.Wave.advance
def watched(self, steps):
    used.update(batch.carry.step.device for batch in self._batches)
    advance(self, steps)
wave.Wave.advance = watched

train(TABULAR, seeds=134, steps=100, out=out)
result = jaxrl.resume(out, 200, progress=False)
print(len(used), len(result.runs), result.state(0).steps, result.state(133).steps)
if index == "1":
    def full(*_):
        raise jaxrl.StorageError("full")
    folder.save = full
try:
    train(TABULAR, seeds=2, out=out + "/another")
except jaxrl.StorageError as error:
    print(error)
"""


@only_on_cpu
def test_two_processes_with_two_devices_each_match_one_device(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    job = [python(JOB, port, index, tmp_path, JAX_NUM_CPU_DEVICES="2") for index in range(2)]
    try:
        for status, out, err in map(finished, job):
            assert status == 0, err
            assert [x for x in out.splitlines() if "Gloo" not in x and x] == [
                "2 134 200 200",
                "full",
            ]
    finally:
        job[1].kill()
    assert [len(wave) for wave in waves(tmp_path)] == [67, 67]
    assert_same_result(jaxrl.load(tmp_path), train(TABULAR, seeds=134))
