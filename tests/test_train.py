"""`jaxrl.train`: seeds, evaluation, and what it refuses."""

import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import probes
import pytest
from probes import assert_close, assert_same, key

import jaxrl
from jaxrl import InputError, dqn
from jaxrl.experiment.planning import make_plan
from jaxrl.runtime import programs

TRACES = []


class Watched(nn.Module):
    """No hidden layer. It notes each time that it is traced."""

    def __call__(self, x):
        TRACES.append(x.shape)
        return x


# Every test here shares this config's programs, and changes only numbers.
CONFIG = dqn.Config(
    network=Watched(),
    learning_rate=0.02,
    gamma=0.5,
    target_period=10,
    num_envs=4,
    replay_ratio=0.25,
    batch_size=16,
    buffer_size=996,
    learning_starts=100,
)
EPISODES = 200
NOISY = probes.two_steps(second=np.linspace(0, 1, 8), noise=1)


def train(env=NOISY, config=CONFIG, steps=2_000, seeds=1, **options):
    options = {"progress": False, "eval_episodes": EPISODES, **options}
    return jaxrl.train(env, config, steps, seeds, **options)


def test_a_seed_is_the_same_alone_among_others_and_at_any_evaluation_frequency():
    alone, among = train(seeds=[5]), train(seeds=[9, 5, 0])
    evaluated = train(seeds=[5], eval_every=330)
    assert among.runs["seed"].tolist() == [9, 5, 0]
    assert among.runs["final_return"].nunique() == 3
    assert evaluated.curves["eval_return"].count() == 7
    for result, run in [(among, 1), (evaluated, 0)]:
        assert_same(result.state(run), alone.state(0))
        assert_same(result.runs["final_return"][run], alone.runs["final_return"][0])
    curve = among.curves[among.curves["run"] == 1]
    assert_same(curve.drop(columns="run").to_numpy(), alone.curves.drop(columns="run").to_numpy())


def test_train_is_make_train_with_the_seeds_key():
    state, _ = jax.jit(lambda: jaxrl.make_train(NOISY, CONFIG, 400)(jaxrl.seed_key(5)))()
    assert_close(train(steps=400, seeds=[5]).state(0), state, 1e-4)


def test_other_numbers_and_seeds_do_not_trace_again():
    before = train()
    traces = len(TRACES)
    config = CONFIG.replace(gamma=1, learning_rate=0.1, tau=0.5, target_period=3, epsilon_steps=9)
    after = train(probes.forever(), config, steps=3_000, seeds=[7], eval_every=1_000)
    assert len(TRACES) == traces > 0
    assert (before.steps, after.steps) == (2_000, 3_000)


@pytest.mark.parametrize(("steps", "taken"), [(1e3, 1_000), (1_001, 1_004), (101, 104)])
def test_steps_and_updates_are_counted(steps, taken):
    result = train(steps=steps)
    assert (result.steps, result.updates) == (taken, (taken - 100) // 4)
    assert result.state(0).updates == result.updates
    assert result.curves["step"].iloc[-1] == taken


def test_evaluation_plays_every_episode_to_its_end_and_reports_the_cap():
    def score(**options):
        return train(probes.short_or_long(limit=20), steps=200, **options).runs.iloc[0]

    capped = score(eval_max_steps=10)
    long = capped["eval_capped"]
    # Counting episodes as they finish would find far more short ones than long ones.
    assert 0.35 * EPISODES < long < 0.65 * EPISODES
    assert_close(capped["final_return"], 1 + 9 * long / EPISODES)
    for whole in score(), score(eval_max_steps=20):
        assert whole["eval_capped"] == 0
        assert_close(whole["final_return"], 1 + 19 * long / EPISODES)
        assert_close(whole["eval_discounted"], 1 + long / EPISODES)


def test_evaluation_uses_the_runs_own_environment_parameters():
    assert [train(probes.forever(n), steps=200).runs["final_return"][0] for n in (3, 7)] == [3, 7]


def test_the_learned_policy_is_scored_greedily_beside_its_prediction():
    env = probes.two_steps(first=3 * np.eye(8)[2], second=2 * np.eye(8)[6])
    result = train(env, CONFIG.replace(epsilon_end=1), steps=8_000)  # training acts at random
    run = result.runs.iloc[0]
    assert (run["final_return"], run["eval_discounted"]) == (3 + 2, 3 + 0.5 * 2)
    assert run["eval_predicted"] == pytest.approx(4, abs=0.05)
    assert result.curves["train_return"].mean() == pytest.approx(5 / 8, abs=0.1)
    assert not run["diverged"]
    policy = jax.jit(result.policy(0))
    assert [policy(key(), np.int32(state)) for state in (0, 1)] == [2, 6]


def test_a_diverged_run_has_no_score():
    run = train(config=CONFIG.replace(learning_rate=3e38)).runs.iloc[0]
    assert run["diverged"] and np.isnan(run["final_return"])


@probes.only_on_cpu
def test_training_never_copies_the_replay_buffer():
    plan = make_plan(NOISY, CONFIG, steps=2_000, eval_episodes=EPISODES)
    setup = plan.setups[0]
    advance = programs.compiled(setup, plan.shape(setup), 1, jax.devices()[0]).advance
    assert probes.copies_in_loops(advance.as_text(), CONFIG.buffer_size) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "CartPole-v2"}, "environment 'CartPole-v2'. Did you mean 'CartPole-v1'"),
        ({"env": probes.TABLE}, r"env must be a name, a gymnax \(env, params\) pair"),
        ({"env": "Pendulum-v1"}, "needs discrete actions.*such as CartPole-v1"),
        ({"config": "dqm"}, "algorithm 'dqm'. Did you mean 'dqn'"),
        ({"config": dqn.Config}, r"such as dqn.Config\(\)"),
        ({"config": CONFIG.replace(gamma=np.array([0.5, 0.9]))}, "Use vmap or sweep="),
        ({"steps": 100}, "too few for learning to start. Raise steps to at least"),
        ({"steps": None}, "Give steps"),
        ({"steps": np.nan}, "steps must be a whole number"),
        ({"steps": 1000.5}, "steps must be a whole number"),
        ({"steps": 1e10}, "steps must be at most"),
        ({"seeds": 0}, "seeds must be between 1 and"),
        ({"seeds": [1, 1]}, "different integers"),
        ({"eval_episodes": -1}, "eval_episodes must be at least 0"),
        ({"eval_evry": 10}, "Did you mean 'eval_every'"),
    ],
)
def test_bad_input_is_refused_before_compiling(arguments, message, monkeypatch):
    monkeypatch.setattr(programs, "compiled", lambda *_: pytest.fail("it got as far as compiling"))
    with pytest.raises(InputError, match=message):
        train(**arguments)


def test_a_decay_that_ends_before_learning_starts_is_refused():
    # Every update would have a learning rate of 0, and the run would score its initial weights.
    with pytest.raises(InputError, match="decay_steps"):
        jaxrl.make_train(NOISY, CONFIG.replace(decay_steps=100), steps=2_000)


def test_importing_has_no_side_effects():
    script = """
import os, sys
import jax
from jax._src import xla_bridge

before = dict(os.environ), dict(jax.config.values)
import jaxrl
from jaxrl import dqn
dqn.Config()
assert not {"gymnax", "pandas"} & set(sys.modules)
assert not xla_bridge.backends_are_initialized()
assert dict(os.environ) == before[0]
assert all(jax.config.values[name] == value for name, value in before[1].items())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
