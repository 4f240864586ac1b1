"""However an experiment is stopped or extended, it ends as if it had run straight through."""

import signal

import flax.linen as nn
import pytest
from experiments import DQN, TABULAR, assert_same_result, finished, python, train, waves
from probes import only_on_cpu, short_or_long

import jaxrl
from jaxrl import InputError, reinforce
from jaxrl.runtime import execute
from jaxrl.runtime.plan import Plan


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell's background job ignores Ctrl-C, and so would the processes that it starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Squash(nn.Module):
    scale: float = 1.0

    def __call__(self, x):
        return nn.tanh(self.scale * x)


EPISODIC = {
    "env": short_or_long(limit=6),
    "config": reinforce.Config(network=Squash(), batch_episodes=4, num_envs=2, baseline="none"),
    "steps": 200,
    "log_every": 10,  # shorter than an iteration, so some points stay empty
    "log_episodes": 30,
    "eval_episodes": 2,
    "progress": False,
}
EXPERIMENTS = pytest.mark.parametrize(
    "experiment", [DQN, TABULAR, EPISODIC], ids=["replay", "tabular", "episodic"]
)


def code(experiment):
    """What a folder cannot hold."""
    return {key: experiment[key] for key in ("env", "config") if experiment is EPISODIC}


def checkpoints(folder):
    return sorted(x.relative_to(folder / "waves").as_posix() for x in folder.glob("waves/*/*"))


# The command line, which sends itself a signal on the n-th return from a function.
VICTIM = """
import os, pkgutil, sys
from jaxrl.cli.main import main
from jaxrl.runtime import execute
from jaxrl.runtime import placement
owner, name, calls, number, *arguments = sys.argv[1:]
execute.CHUNK_SECONDS = 1e9  # a wave's first chunk is one iteration; others end at evaluations
placement.workers, placement.CPU_WAVE_RUNS_PER_CORE = lambda: 2, 1
owner, seen = pkgutil.resolve_name("jaxrl." + owner), []
function = getattr(owner, name)
def signalling(*args):
    result = function(*args)
    seen.append(name)
    if len(seen) == int(calls):
        os.kill(os.getpid(), int(number))
    return result
setattr(owner, name, signalling)
sys.exit(main(arguments))
"""


@only_on_cpu
@pytest.mark.long
def test_real_processes_stopped_at_several_moments(tmp_path):
    expected = train(DQN, seeds=5, eval_every=200, checkpoint_seconds=0, out=tmp_path / "whole")
    out = tmp_path / "stopped"

    def stop(owner, name, calls, number, *arguments):
        arguments = arguments or ("resume", out)
        status, _, err = finished(python(VICTIM, owner, name, calls, int(number), *arguments))
        assert "Traceback" not in err, err
        return status

    start = "train", "--config", tmp_path / "whole/config.toml", "--out", out
    assert stop("runtime.wave:Wave", "advance", 1, signal.SIGKILL, *start) == -signal.SIGKILL
    assert waves(out) == [[0, 1], [2, 3], [4]]
    with pytest.raises(InputError, match="no checkpoint yet"):
        jaxrl.load(out)

    assert stop("runtime.wave:Wave", "advance", 2, signal.SIGINT) == 130
    assert checkpoints(out) == ["0000/0000000020", "0000/0000000200"]
    assert "5 runs are unfinished" in jaxrl.load(out).summary()

    # Within a checkpoint's write: its arrays and tables are there, but not yet its index.
    assert stop("storage.checkpoints", "write_tables", 4, signal.SIGKILL) == -signal.SIGKILL
    assert checkpoints(out)[-2:] == ["0001/0000000020", "0001/0000000200.partial"]
    assert jaxrl.load(out).runs["steps"].tolist() == [400, 400, 20, 20]

    assert stop("runtime.wave:Wave", "advance", 4, signal.SIGTERM) == 143
    assert checkpoints(out)[2:] == ["0001/0000000200", "0001/0000000400", "0002/0000000020"]

    trained = set()
    result = jaxrl.resume(out, progress=False, callback=lambda x: trained.update(x.curves["run"]))
    assert trained == {4}
    assert_same_result(result, expected)
    assert_same_result(jaxrl.load(out), expected)
    for name in ("runs.csv", "curves.csv", "config.toml"):
        assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@EXPERIMENTS
def test_ctrl_c_saves_at_once_and_resume_goes_on_exactly(experiment, tmp_path):
    def interrupt(now):
        if now.steps_done >= 3 * 70:
            signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(experiment, seeds=3, eval_every=70, out=tmp_path, callback=interrupt)
    assert signal.getsignal(signal.SIGINT) is handler
    assert checkpoints(tmp_path) == ["0000/0000000070"]
    result = jaxrl.resume(tmp_path, progress=False, **code(experiment))
    assert_same_result(result, train(experiment, seeds=3, eval_every=70))


@EXPERIMENTS
def test_an_extended_run_is_the_longer_run(experiment, tmp_path):
    train(experiment, seeds=2, steps=93, eval_every=70, out=tmp_path)
    result = jaxrl.resume(tmp_path, experiment["steps"], progress=False, **code(experiment))
    assert_same_result(result, train(experiment, seeds=2, eval_every=70))
    assert_same_result(jaxrl.load(tmp_path, **code(experiment)), result)
    with pytest.raises(InputError, match="steps must be at least"):
        jaxrl.resume(tmp_path, 100, **code(experiment))


def crash(now):
    raise RuntimeError("in a callback")


@EXPERIMENTS
def test_a_result_stays_until_its_extension_ends_and_the_old_count_returns_to_it(
    experiment, tmp_path
):
    options, calls = (
        {"progress": False, "checkpoint_seconds": 0, **code(experiment)},
        iter(range(4)),
    )
    short = train(experiment, seeds=2, steps=93, eval_every=70, out=tmp_path)
    with pytest.raises(StopIteration):  # after several checkpoints
        jaxrl.resume(tmp_path, 20_000, callback=lambda _: next(calls), **options)
    assert_same_result(jaxrl.load(tmp_path, **code(experiment)), short)
    assert_same_result(jaxrl.resume(tmp_path, 93, **options), short)
    assert_same_result(jaxrl.resume(tmp_path, **options), short)

    step = int(checkpoints(tmp_path)[-1][5:])  # an abandoned checkpoint, without a final score
    expected = train(experiment, seeds=2, steps=step, eval_every=70)
    assert_same_result(jaxrl.resume(tmp_path, step, **options), expected)


def test_an_error_in_a_callback_comes_after_a_checkpoint(tmp_path):
    with pytest.raises(RuntimeError, match="in a callback"):
        train(DQN, out=tmp_path, callback=crash)
    assert jaxrl.load(tmp_path).runs["steps"].tolist() == [20]
    with pytest.raises(RuntimeError):
        jaxrl.resume(tmp_path, 500, progress=False, callback=crash)
    assert_same_result(jaxrl.resume(tmp_path, progress=False), train(DQN, steps=500))


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_hangup_or_a_schedulers_warning_saves_first(number, tmp_path):
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            train(DQN, out=tmp_path, callback=lambda _: signal.raise_signal(number))
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert checkpoints(tmp_path) == ["0000/0000000020"]


@pytest.mark.long
def test_a_closed_pipe_saves_and_ends_quietly(tmp_path):
    script = "import sys; from jaxrl.cli.main import main; sys.exit(main(sys.argv[1:]))"
    job = "train", "q-learning", "--env", "DynaMaze-textbook", "--steps", 200, "--out"
    unread, unwatched = python(script, *job, tmp_path / "a"), python(script, *job, tmp_path / "b")
    unread.stdout.close(), unwatched.stderr.close()
    assert (unread.wait(120), unwatched.wait(120)) == (141, 141)
    assert "Error" not in unread.stderr.read()
    assert jaxrl.load(tmp_path / "a").unfinished == 0
    assert checkpoints(tmp_path / "b") == ["0000/0000000001"]


def test_a_callback_sees_every_row_whole_however_short_the_chunks(monkeypatch):
    expected, rows = train(EPISODIC, eval_every=5), []
    monkeypatch.setattr(execute, "CHUNK_SECONDS", 0)
    result = train(EPISODIC, eval_every=5, callback=lambda now: rows.extend(now.curves.values))
    assert_same_result(result, expected)
    assert str([row.tolist() for row in rows]) == str(expected.curves.values.tolist())


@EXPERIMENTS
def test_a_log_longer_than_its_window_on_the_device_is_the_same(experiment, monkeypatch):
    expected, shape = train(experiment, seeds=2, log_every=7, eval_every=70), Plan.shape
    monkeypatch.setattr(Plan, "shape", lambda *given: shape(*given)._replace(points=3))
    assert_same_result(train(experiment, seeds=2, log_every=7, eval_every=70), expected)


def test_python_objects_must_be_given_again_and_be_the_same(tmp_path):
    result, same = train(EPISODIC, out=tmp_path), code(EPISODIC)
    assert jaxrl.load(tmp_path).summary() == result.summary()
    for changes, message in [
        ({"env": None}, "pass the same env="),
        ({"config": None}, "pass the same config="),
        ({"env": short_or_long(limit=7)}, "env_params was"),
        ({"env": (jaxrl.wrappers.StickyActions(same["env"][0]), same["env"][1])}, "StickyActions"),
        ({"config": same["config"].replace(gamma=0.5)}, "gamma was 0.99"),
        ({"config": same["config"].replace(network=Squash(2.0))}, "scale=2.0"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxrl.resume(tmp_path, **same | changes)
