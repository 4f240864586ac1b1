"""Every shipped preset is valid and reachable. No test here depends on a tuned number."""

import fnmatch
import functools
import re
import tomllib
from importlib import resources

import jax.numpy as jnp
import pytest
from gymnax.environments import spaces
from probes import Clock, ClockParams, two_steps

import jaxrl
from jaxrl import InputError, presets
from jaxrl.algorithms import registry
from jaxrl.envs.adapt import make_task
from jaxrl.loops.setups import make_setup

FILES = {
    file.name.removesuffix(".toml"): tomllib.loads(file.read_text("utf-8"))
    for file in sorted(resources.files(presets).iterdir(), key=str)
    if file.name.endswith(".toml")
}
TABLES = [(x, name) for x in FILES for name, table in FILES[x].items() if isinstance(table, dict)]

IMAGES = Clock(lambda time: jnp.zeros((5, 5, 2)), spaces.Box(0, 1, (5, 5, 2)))
KINDS = {
    "finite states": two_steps(),
    "image observations": (IMAGES, ClockParams()),
    "continuous actions": (Clock(actions=spaces.Box(-1, 1, (1,))), ClockParams()),
    "discrete actions": (Clock(), ClockParams()),
}


@pytest.fixture(autouse=True)
def _make_each_task_once(monkeypatch):
    monkeypatch.setattr(
        presets, "make_task", lambda env: task_for(env) if isinstance(env, str) else make_task(env)
    )


@functools.cache
def task_for(name):
    """A stand-in takes the name of another suite's task, which need not be installed."""
    if not isinstance(name, str) or "/" not in name:
        return make_task(name)
    is_continuous = name.startswith(("brax", "playground"))
    env = type("StandIn", (Clock,), {"name": name})(
        actions=spaces.Box(-1, 1, (1,)) if is_continuous else None
    )
    return make_task((env, ClockParams()))


def test_each_algorithm_has_a_file_and_each_file_an_algorithm():
    built_in = {*jaxrl.algorithms.BUILT_IN, *jaxrl.algorithms.VARIANTS}
    assert set(FILES) == built_in


@pytest.mark.parametrize(("algorithm", "name"), TABLES)
def test_every_table_is_reached_and_builds_a_config(algorithm, name):
    if name in KINDS:
        envs, source = [KINDS[name]], f" defaults for {name}"
    else:
        envs, source = fnmatch.filter(jaxrl.env_names(), name), f" preset for {name}"
        envs = [re.sub(r"\[(.)-.\]", r"\1", name).replace("*", "x")] if "/" in name else envs
    found = ((env, jaxrl.preset(algorithm, env)) for env in envs)
    env, preset = next((x for x in found if x[1].source.endswith(source)), (None, None))
    assert preset is not None, "no environment gets this table"
    assert type(preset.config) is registry.find(algorithm).Config

    table = FILES[algorithm] | FILES[algorithm][name]
    for setting, value in table.items():
        if isinstance(value, int | float):
            assert getattr(preset if setting in preset._fields else preset.config, setting) == value
    setup = make_setup(task_for(env) if isinstance(env, str) else make_task(env), preset.config)
    assert setup.iterations(preset.steps) >= 1


@pytest.fixture
def own_presets(monkeypatch, tmp_path):
    monkeypatch.setattr(presets.resources, "files", lambda package: tmp_path)
    (tmp_path / "dqn.toml").write_text(
        """
        gamma = 0.5
        tau = 0.25
        ["discrete actions"]
        batch_size = 1
        ["Cart*"]
        steps = 4_000
        gamma = 0.75
        decay_steps = 2_000
        epsilon_steps = 1_000
        [CartPole-v1]
        batch_size = 2
        """
    )


def test_the_first_matching_name_wins_over_kinds_and_common_keys(own_presets):
    named = jaxrl.preset("dqn", "CartPole-v1", dueling=True)
    schedules = {"decay_steps": 2_000, "epsilon_steps": 1_000}
    expected = jaxrl.dqn.Config(gamma=0.75, tau=0.25, dueling=True, **schedules)
    assert named[:4] == (expected, 4_000, None, "the preset for Cart*, with changes")
    by_kind, other = (
        jaxrl.preset("dqn", KINDS[x]) for x in ("finite states", "continuous actions")
    )
    assert (by_kind.config.batch_size, by_kind.source) == (1, "the defaults for discrete actions")
    assert (other.config.gamma, other.source) == (0.5, "the algorithm's defaults")


def test_schedules_stretch_for_a_longer_run_but_not_a_shorter(own_presets):
    def schedules(steps, **changes):
        config = jaxrl.preset("dqn", "CartPole-v1", steps, **changes).config
        return config.decay_steps, config.epsilon_steps, config.learning_starts

    starts = jaxrl.dqn.Config().learning_starts
    assert schedules(2_000) == (2_000, 1_000, starts)
    assert schedules(12_000) == (6_000, 3_000, starts)
    assert schedules(12_000, epsilon_steps=5) == (6_000, 5, starts)


def test_a_config_of_ones_own_needs_steps():
    with pytest.raises(InputError, match="Give steps"):
        jaxrl.make_train("CartPole-v1", jaxrl.ppo.Config())


def test_mujocos_preset_does_not_take_atari():
    def matches(name):
        return any(fnmatch.fnmatchcase(f"gymnasium/{name}", x) for x in FILES["ppo"])

    assert all(matches(f"{x}-v5") for x in ("Ant", "HalfCheetah", "Walker2d"))
    assert not matches("ALE/Pong-v5")
