"""Waves, devices and processes change where a run goes, and never what it computes."""

import gc
import math
import socket
import tracemalloc
import types

import jax
import pytest
from experiments import DQN, TABULAR, assert_same_result, finished, python, train, waves
from probes import only_on_cpu

import jaxrl
from jaxrl import InputError
from jaxrl.experiment.planning import make_plan
from jaxrl.runtime import memory, placement, programs, wave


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


MIB = 2**20


class Card:
    """A stand-in accelerator. Runs need `each` bytes, and it really holds `most_runs` of them."""

    platform = "gpu"

    def __init__(self, stats, each=MIB, most_runs=math.inf):
        self.stats, self.each, self.most_runs, self.compiled = stats, each, most_runs, []

    def memory_stats(self):
        return self.stats

    def place(self, monkeypatch, seeds, cards=1, saves=False, **changes):
        def compiled(setup, shape, width, device):
            self.compiled.append(width)
            return types.SimpleNamespace(peak_bytes=lambda: width * self.each)

        def rehearse(compiled, setup, shape, width, device):
            if width > self.most_runs:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

        plan = make_plan(DQN["env"], DQN["config"].replace(**changes), seeds, steps=400)
        layout = programs.layout(plan.setups[0], plan.shape(plan.setups[0]))
        monkeypatch.setattr(jax, "local_devices", lambda: [self] * cards)
        monkeypatch.setattr(programs, "layout", lambda setup, shape: layout)
        monkeypatch.setattr(programs, "compiled", compiled)
        monkeypatch.setattr(programs, "rehearse", rehearse)
        placed = placement.place(plan, plan.members, saves)
        return placed.width, placed.wave_runs


def free(mebibytes):
    return {"bytes_limit": (5 + mebibytes / placement.FREE_SHARE) * MIB, "bytes_in_use": 5 * MIB}


def test_accelerators_take_even_waves_within_their_memory(monkeypatch):
    assert Card(free(20.5)).place(monkeypatch, 100, cards=2) == (17, 34)  # 20 fit, so 3 waves


def test_nothing_wider_than_the_card_is_compiled_although_little_is_stored(monkeypatch):
    card = Card(free(64_000), each=80 * MIB)
    assert card.place(monkeypatch, 4_096) == (683, 683)  # 800 fit, so 6 waves
    assert set(card.compiled) == {placement.PROBE_WIDTH, 683}


@pytest.mark.parametrize("stats", [None, {}, {"bytes_in_use": 7}, free(10_000)])
def test_the_width_halves_until_the_card_really_holds_it(stats, monkeypatch):
    assert Card(stats, most_runs=70).place(monkeypatch, 256) == (64, 64)


def test_a_run_that_exhausts_the_card_is_refused(monkeypatch):
    with pytest.raises(InputError, match="One run exhausts"):
        Card(None, most_runs=0).place(monkeypatch, 8)


@pytest.mark.parametrize(("saves", "width"), [(False, 2_048), (True, 1_024)])
def test_a_wave_that_is_saved_must_fit_the_host_too(saves, width, monkeypatch):
    monkeypatch.setattr(memory, "free_on_host", lambda: 21 * 2**30)
    card = Card(free(64_000), each=13 * MIB)  # 2,048 rings of 12 MB are 23 GiB
    assert card.place(monkeypatch, 2_048, saves=saves, buffer_size=250_000)[0] == width


@only_on_cpu
def test_a_checkpoints_copy_counts_toward_memory_gib(tmp_path):
    config = DQN["config"].replace(buffer_size=2 * 10**7)
    with pytest.raises(InputError, match=r"checkpoint's copy, needs about 1\.79 GiB"):
        train(DQN, config=config, memory_gib=1, out=tmp_path)


@only_on_cpu
def test_a_resume_names_only_remedies_that_it_has(tmp_path):
    train(DQN, seeds=16, out=tmp_path)
    for changes, remedy in [
        ({"steps": 10**9}, "can be extended to 5,000,000 steps"),
        ({"steps": 500, "memory_gib": 1e-6}, "Resume with more memory"),
        ({"steps": 500, "memory_gib": 1e-4}, "16 runs at once.*Resume with more memory"),
    ]:
        with pytest.raises(InputError, match=remedy) as caught:
            jaxrl.resume(tmp_path, progress=False, **changes)
        assert "Raise" not in str(caught.value) and "Lower" not in str(caught.value)
        assert jaxrl.load(tmp_path).steps == 400


@only_on_cpu
def test_an_accelerators_waves_train_and_resume_as_a_cpus_do(tmp_path, monkeypatch):
    options = {"seeds": 3, "eval_every": 100, "keep_agents": "best"}
    expected = train(TABULAR, **options)
    for module in placement, wave:
        monkeypatch.setattr(module, "on_cpu", lambda: False)
    train(TABULAR, steps=100, out=tmp_path, **options)
    assert_same_result(jaxrl.resume(tmp_path, 200, progress=False), expected)


def test_a_rehearsal_runs_the_programs_that_train():
    plan = make_plan(DQN["env"], DQN["config"], steps=400, eval_episodes=2)
    setup, shape, device = plan.setups[0], plan.shape(plan.setups[0]), jax.devices()[0]
    results = []

    def watched(program):
        return lambda *arguments: results.append(program(*arguments)) or results[-1]

    compiled = programs.Programs(*map(watched, programs.compiled(setup, shape, 1, device)))
    programs.rehearse(compiled, setup, shape, 1, device)
    assert (results[1][0].updates.tolist(), results[2]["eval_return"].tolist()) == ([1], [1])


def test_a_checkpoint_is_on_the_host_once_and_a_resumed_one_is_let_go(tmp_path):
    config, held = DQN["config"].replace(buffer_size=800_000), []
    wave_bytes = 2 * 800_000 * 48
    train(DQN, config=config, seeds=2, steps=100, out=tmp_path)
    tracemalloc.start()  # which sees NumPy's arrays, and not the device's
    try:
        jaxrl.resume(
            tmp_path,
            200,
            progress=False,
            callback=lambda _: held.append(tracemalloc.get_traced_memory()[0]),
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert held[-1] < 0.5 * wave_bytes
    assert wave_bytes < peak < 1.5 * wave_bytes


def test_a_kept_progress_holds_no_device_memory_and_still_tells_its_own_rows():
    train(DQN)
    kept, before = [], len(jax.live_arrays())
    curves = train(DQN, eval_every=100, callback=kept.append).curves
    gc.collect()
    assert len(jax.live_arrays()) <= before
    assert [step for now in kept for step in now.curves["step"]] == curves["step"].tolist()


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 900,
                "job/memory.current": 700,
                "job/memory.stat": "inactive_file 100",
            }
            | {"job/step/memory.max": "max", "job/step/memory.stat": "inactive_file 0"},
        ),
        (
            "5:cpu,cpuacct:/\n4:memory:/docker/abc",
            {"memory/memory.limit_in_bytes": 500, "memory/memory.usage_in_bytes": 250}
            | {"memory/memory.stat": "total_inactive_file 50"},
        ),
    ],
)
def test_a_control_groups_limit_counts(own, files, tmp_path, monkeypatch):
    for name, content in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    assert memory.free_on_host() == 300


@pytest.mark.parametrize("job", [{"MEM_PER_NODE": 64}, {"MEM_PER_CPU": 16, "CPUS_ON_NODE": 4}])
def test_a_slurm_jobs_limit_counts(job, monkeypatch):
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(InputError, match="0 GiB is available"):  # this process has more already
        train(DQN)


@pytest.mark.parametrize(
    "changes, message",
    [
        (
            {"sweep": {"buffer_size": [128, 10**8]}, "memory_gib": 1},
            r"about 4\.4\d GiB.*buffer_size",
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
import time, jaxrl
from jaxrl.storage import folder
from jaxrl.runtime import processes
from jaxrl.runtime import wave
from experiments import TABULAR, train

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

# No collective starts before everyone is there, and none carries more than a piece.
gather, processes.PIECE = processes.multihost_utils.process_allgather, 1_000
def checked(piece):
    assert len(piece) <= 1_000 and time.time() > began + 1
    return gather(piece)
began, processes.multihost_utils.process_allgather = time.time(), checked
data = processes.on_each(lambda: time.sleep(2 * int(index)) or index * (2_500 + 999 * int(index)))
print(data == ["0" * 2_500, "1" * 3_499])
class Local(Exception):
    __reduce__ = None
for error in ZeroDivisionError("zero"), Local("local"):
    def fail():
        if index == "1":
            raise error
    try:
        processes.on_each(fail)
    except Exception as caught:
        print(str(caught).split()[-1])
"""


@only_on_cpu
@pytest.mark.long
def test_two_processes_with_two_devices_each_match_one_device(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    job = [python(JOB, port, index, tmp_path, JAX_NUM_CPU_DEVICES="2") for index in range(2)]
    try:
        for status, out, err in map(finished, job):
            assert status == 0, err
            assert [
                x for x in out.splitlines() if "Gloo" not in x and "peer ranks" not in x and x
            ] == [
                "2 134 200 200",
                "full",
                "True",
                "zero",
                "local",
            ]
    finally:
        job[1].kill()
    assert [len(wave) for wave in waves(tmp_path)] == [67, 67]
    assert_same_result(jaxrl.load(tmp_path), train(TABULAR, seeds=134))
