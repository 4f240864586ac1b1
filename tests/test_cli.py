"""Each command, as a user types it."""

import contextlib
import json
import shlex
import shutil

import jax
import pytest
from experiments import TABULAR, assert_same_result, finished, python, train
from PIL import Image

import jaxrl
from jaxrl.cli import commands
from jaxrl.cli.main import main

TRAIN = (
    "train q-learning --env CliffWalking-textbook --env-param max_steps_in_episode=20 "
    "--learning-rate 0.5 --log-every 50 --log-episodes 4 --eval-episodes 2 --steps 200"
)
cache_compilations = commands._cache_compilations


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A working directory with the run folder `a`. Presets and JAX's settings stay out of it."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(home):
        patch.setattr(commands, "_cache_compilations", lambda: None)
        patch.setattr(jaxrl.presets, "_table", lambda *_: ("no preset", {}))
        assert main(shlex.split(f"{TRAIN} --seeds 3 --sweep gamma=0.5,1 --out a --quiet")) == 0
        yield home


@pytest.fixture
def run(home, capsys):
    def run(command, status=0):
        capsys.readouterr()
        actual, printed = main(shlex.split(command)), capsys.readouterr()
        assert actual == status, printed.err
        return printed

    return run


def test_the_command_line_trains_what_python_does(home):
    assert_same_result(jaxrl.load("a"), train(TABULAR, seeds=3, sweep={"gamma": [0.5, 1]}))


def test_a_folders_config_reproduces_its_run(run):
    out = run("train --config a/config.toml --out again --plot again/plot.svg").out
    assert "q_learning on CliffWalking-textbook" in out
    assert "6 runs of 200 steps" in out
    assert_same_result(jaxrl.load("again"), jaxrl.load("a"))
    with open("again/plot.svg") as picture:
        assert "<svg" in picture.read()


@pytest.mark.parametrize("steps", ["1000", "1_000", "1e3"])
def test_json_is_one_strict_object_and_progress_is_apart(run, steps):
    out, err = run(f"{TRAIN} --steps {steps} --sweep gamma=0.5,1 --learning-rate 1e30 --json")
    document = json.loads(out, parse_constant=pytest.fail)
    assert (document["steps"], document["updates"]) == (1000, 1000)
    assert document["steps_per_second"] == pytest.approx(2000 / document["run_seconds"])
    assert (document["backend"], document["compile_seconds"] >= 0) == (jax.default_backend(), True)
    rows = [(x["gamma"], x["diverged"], x["final_return"]) for x in document["runs"]]
    assert rows == [(0.5, True, None), (1, True, None)]
    assert "100%" in err


def test_resume_extends_and_compare_and_plot_span_folders(run):
    shutil.copytree("a", "b")
    assert json.loads(run("resume b --steps 3e2 --json").out)["steps"] == 300
    rows = json.loads(run("compare a b --threshold 0 --json").out)
    assert [(x["label"], x["steps"], x["median_steps"]) for x in rows[1:3]] == [
        ("a, gamma=1", 200, None),
        ("b, gamma=0.5", 300, None),
    ]
    assert [x["iqm"] for x in rows[2:]] == jaxrl.load("b").table()["iqm"].tolist()
    assert "p_better" in run("compare a").out
    assert Image.open(run("plot a b").out.strip()).format == "PNG"


def test_eval_scores_a_saved_policy_and_draws_it(run, monkeypatch):
    monkeypatch.setattr("jaxrl.envs.video.MAX_FRAMES", 2)
    scores = json.loads(run("eval a --run 4 --episodes 2 --json --gif a.gif").out)
    assert scores["eval_return"] == jaxrl.load("a").evaluate(4, episodes=2)["eval_return"]
    assert scores["eval_discounted"] == scores["eval_return"]  # run 4 has a gamma of 1
    assert Image.open("a.gif").format == "GIF"
    assert "run 0 after 200 steps: 2 episodes, greedy" in run("eval a --episodes 2").out


def test_list_names_what_train_takes(run):
    assert {"q-learning", "dqn", "CartPole-v1"} <= set(run("list").out.split())


@pytest.mark.parametrize(
    "command, message",
    [
        ("", "required"),
        ("trian", "invalid choice"),
        ("train", "Name an algorithm"),
        ("train dqn", "Name the env"),
        ("train dqnn --env CartPole-v1", "Did you mean 'dqn'"),
        ("train dqn --env cartpole", "Did you mean 'CartPole-v1'"),
        ("train dqn --env Pendulum-v1", "ontinuous"),
        ("train dqn --env CartPole-v1 --steps 10", "too few"),
        ("train dqn --env CartPole-v1 --buffer-size 8", "larger than buffer_size"),
        ("train --config missing.toml", "Cannot read missing.toml"),
        *(
            (f"{TRAIN} {flags}", message)
            for flags, message in [
                ("--gama 1", "Did you mean '--gamma'"),
                ("--gamma 1.5", "gamma must be between"),
                ("--gamma nan", "gamma must be a finite number"),
                ("--gamma -1e-3", "gamma must be between"),
                ("--steps 1,000", "steps must be a whole number"),
                ("--steps 3e9", "at most 2,147,483,647"),
                ("--seeds 0", "--seeds must be at least 1"),
                ("--seeds 1,2", "--seeds must be a whole number"),
                ("--sweep gamma", "NAME=VALUE"),
                ("--sweep gamma=0.5,,1", "gamma must be"),
                ("--sweep gamma=0.5 --gamma 1", "both set and swept"),
                ("--env-param wind=1", "Unknown environment parameter"),
                ("--env-arg size=1", "Cannot make"),
                ("--network MLP((", "network must look like"),
                ("--memory-gib 1e-9", "memory_gib"),
                ("--out a", "already exists"),
                ("--plot no/plot.png", "no folder"),
                ("--tensorboard a/runs.csv --quiet", "Cannot log"),
                ("extra", "unrecognized"),
            ]
        ),
        ("resume missing", "not a run folder"),
        ("resume a --steps 10", "at least 200"),
        ("resume a --gamma 1", "unrecognized"),
        ("eval a --run 6", "no run 6"),
        ("eval a --episodes 0", "at least 1"),
        ("eval a --seed -1", "at least 0"),
        ("plot a --kind pie", "Unknown kind"),
        ("plot a --metric lost", "Did you mean 'loss'"),
        ("compare a ./a", "named twice"),
        ("compare a --threshold nan", "threshold must be"),
    ],
    ids=lambda text: text.removeprefix(TRAIN)[:40],
)
def test_bad_input_is_one_message_and_status_2(run, command, message):
    out, err = run(command, status=2)
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("jaxrl: ") and message in err


def test_damage_is_reported_in_lines_and_with_status_1(run, home):
    shutil.copytree("a", "damaged")
    (home / "damaged/waves/0000/0000000200/checkpoint.json").unlink()
    assert run("resume damaged", status=1).err.count("\n") == 1


def test_compilations_are_cached_in_the_users_cache(monkeypatch):
    settings = {}
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    cache_compilations()
    assert "jaxrl" in settings["jax_compilation_cache_dir"]
    assert all(hasattr(jax.config, name) for name in settings)


def test_help_is_instant_because_it_needs_no_jax():
    script = "import sys; sys.modules['jax'] = None; from jaxrl.cli.main import main; main()"
    status, out, _ = finished(python(script, "--help"))
    assert (status, "q-learning" in out) == (0, True)


def test_an_algorithms_help_lists_its_settings(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "dqn", "--help"])
    assert "--target max|double|clipped|two_estimators" in capsys.readouterr().out
