"""Studies, on a bandit whose best settings are known."""

import json
import tomllib

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from experiments import TABULAR
from probes import table

import jaxrl
from jaxrl import InputError, Range
from jaxrl.algorithms import BUILT_IN, registry
from jaxrl.cli.main import main
from jaxrl.experiment import search_spaces
from jaxrl.experiment.planning import make_plan
from jaxrl.runtime.plan import signature


class Dial(jaxrl.RolloutConfig):
    """Its action is `position`, and past 6 it diverges. `position` and `limit` can contradict."""

    position: int = jaxrl.setting(0, doc="")
    idle: float = jaxrl.setting(0.0, doc="")
    limit: int = jaxrl.setting(9, doc="")

    def validate(self):
        if self.position > self.limit:
            raise InputError("position is past limit")


@pytest.fixture(autouse=True)
def dial(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    jaxrl.register(DIAL)


DIAL = jaxrl.Algorithm(
    "dial",
    Dial,
    lambda key, spec, config: jnp.zeros(1),
    lambda key, state, obs, config, step=0, greedy=False: (
        jnp.full(len(obs), config.position),
        None,
    ),
    lambda key, state, batch, config: (jnp.where(config.position > 6, jnp.nan, state), {}),
)
BANDIT = table(reward=[0, 1, 2, 3, 4, 9, 5, 99], noise=0.1, terminal=True)
SPACE = {"position": Range(0, 7), "idle": Range(1e-3, 1, log=True), "limit": [9, 5]}
STUDY = {"space": SPACE, "trials": 24, "seeds": 2, "steps": 128, "progress": False}


def test_a_study_finds_the_best_and_resumes_as_if_unbroken(tmp_path):
    whole = jaxrl.tune(BANDIT, Dial(), **STUDY)
    assert whole.preset.config.position == whole.changes["position"] == 5
    trials = whole.trials
    assert (trials["refused"] == (trials["position"] > trials["limit"])).all()
    assert (trials["diverged"] == (trials["position"] == 7) & ~trials["refused"]).all()
    assert trials[["refused", "diverged"]].any().all()
    assert (np.isinf(trials["score"]) == trials["refused"] | trials["diverged"]).all()
    assert next(iter(whole.importance)) == "position"
    assert (
        whole.budget["steps"]
        == 128 * whole.budget["runs"]
        == 128 * (2 * (~trials["refused"]).sum() + 4 * 5)
    )
    assert whole.confirmation.scores().between(8.9, 9.1).all()

    seen = {}

    def watch(now):
        seen.setdefault(now.part.split()[0], set()).update(
            now.config(x)["seed"] for x in now.finished
        )
        if now.part == "trials 8 to 15" and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jaxrl.tune(BANDIT, Dial(), **STUDY, out=tmp_path / "study", callback=watch)
    with pytest.raises(InputError, match="8 of its 24"):
        jaxrl.load(tmp_path / "study")
    resumed = jaxrl.resume(
        tmp_path / "study", env=BANDIT, config=Dial(), progress=False, callback=watch
    )
    for other in (resumed, jaxrl.load(tmp_path / "study")):
        pd.testing.assert_frame_equal(other.trials, trials)
        assert other.confirmation.scores().tolist() == whole.confirmation.scores().tolist()
    assert [*map(len, seen.values())] == [2, 4, 8] and len(set.union(*seen.values())) == 14
    assert [x.name for x in (tmp_path / "study").iterdir() if x.is_dir()] == ["confirmation"]


def test_the_config_as_given_wins_if_no_trial_beats_it():
    tuning = jaxrl.tune(
        BANDIT, Dial(position=5), **STUDY | {"space": {"position": [1, 2]}, "trials": 4}
    )
    assert (tuning.changes, tuning.preset.config.position) == ({}, 5)


def test_a_study_over_a_suite_weighs_tasks_by_their_references():
    envs = {
        "large": table(reward=[0, 500, 600, *[0] * 5], terminal=True),
        "small": table(reward=[0, 1, *[0] * 6], terminal=True),
    }
    study = STUDY | {"space": {"position": [1, 2]}, "trials": 8}
    with pytest.raises(InputError, match="no random and reference"):
        jaxrl.tune(envs, Dial(), **study)
    references = {"large": (0, 1_000), "small": (0, 1)}

    def config(env):  # so that a trial equals the given config on one task alone
        return Dial(position=2 * (env is envs["large"]))

    tuning = jaxrl.tune(envs, config, **study, references=references)
    assert tuning.changes == {"position": 1}
    suite = jaxrl.train_suite(envs, tuning.preset, references=references, progress=False)
    assert suite.scores().tolist() == tuning.confirmation.scores()[:, :1].tolist() == [[0.5], [1]]
    with pytest.raises(InputError, match="tuned on other tasks"):
        jaxrl.train(BANDIT, tuning.preset)


def test_the_command_line_writes_a_config_file_that_train_takes(tmp_path, capsys):
    task = [
        "--env",
        "CliffWalking-textbook",
        "--env-param",
        "max_steps_in_episode=20",
        "--steps",
        "200",
    ]
    search = [
        "--space",
        "learning_rate=0.01:1:log",
        "--space",
        "gamma=0.9,1",
        "--trials",
        "3",
        "--seeds",
        "1",
    ]
    assert main(["tune", "q-learning", *task, *search, "--out", str(tmp_path / "s"), "--json"]) == 0
    told, best = json.loads(capsys.readouterr().out), tmp_path / "s" / "best.toml"
    assert len(told["trials"]) == 3
    assert main(["tune", "q-learning", *task, *search, "--gamma", "0.5"]) == 2
    assert told["changes"].items() <= tomllib.loads(best.read_text())["config"].items()
    assert main(["train", "--config", str(best)]) == main(["resume", str(tmp_path / "s")]) == 0
    assert "3 trials of 1 seeds" in capsys.readouterr().out
    tuned = jaxrl.load(tmp_path / "s").preset
    assert tuned.lasting(2_000).config.epsilon_steps == 10 * tuned.config.epsilon_steps
    assert tuned.steps == 200 and (tmp_path / "s" / "plot.png").exists()


@pytest.mark.parametrize("name", sorted({*BUILT_IN} - {"prediction"}))
def test_a_default_space_is_valid_and_needs_one_program(name):
    env = {"sac": "Pendulum-v1", "td3": "Pendulum-v1", "dyna_q": TABULAR["env"]}.get(
        name, "CartPole-v1"
    )
    plan = make_plan(env, name)
    space = search_spaces.checked_space(search_spaces.default_space([plan]), [plan])
    ends = [
        {k: x[i] if isinstance(x, list) else (x.low, x.high)[i] for k, x in space.items()}
        for i in (0, -1)
    ]
    low, high = (plan.setups[0].replace(config=plan.config.replace(**end)) for end in ends)
    assert signature(low) == signature(high)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"lr": [0.1]}, "Did you mean 'learning_rate'"),
        ({"gamma": Range(0.5, 2)}, "between 0 and 1"),
        ({"gamma": (0.5, 0.9)}, "needs a jaxrl.Range or a list"),
        ({"target_period": Range(0.5, 9)}, "whole number"),
    ],
)
def test_a_bad_space_is_refused(space, message):
    with pytest.raises(InputError, match=message):
        jaxrl.tune("CartPole-v1", "dqn", space)


def test_the_default_space_brings_no_epsilon_to_noisy_networks():
    space = search_spaces.default_space([make_plan("CartPole-v1", "rainbow", 1, None)])
    assert "learning_rate" in space and not space.keys() & {"epsilon_end", "epsilon_steps"}
