"""Plausible mistakes that would give a wrong number, or a traceback, are refused by their cause."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from by_hand import random_batch, random_state
from gymnax.wrappers import purerl
from probes import key

import jaxrl
from jaxrl import InputError, dqn, wrappers

SPEC = jaxrl.Spec(jaxrl.Box(-5, 5, (4,)), jaxrl.Discrete(2))
BATCH = random_batch(SPEC, 4)


class Scaled(purerl.GymnaxWrapper):
    def __init__(self, env, scales_final):
        super().__init__(env)
        self.final_scale = 10 if scales_final else 1

    def step(self, key, state, action, params):
        obs, *rest, info = self._env.step(key, state, action, params)
        final = self.final_scale * info["final_observation"]
        return 10 * obs, *rest, {**info, "final_observation": final}


def test_a_wrapper_must_change_the_final_observation_too():
    env, params = jaxrl.make_env("CartPole-v1")
    assert jaxrl.env_spec((Scaled(env, True), params)).obs.shape == (4,)
    with pytest.raises(InputError, match="final_observation"):
        jax.jit(lambda: jaxrl.env_spec((Scaled(env, False), params)))()


@pytest.mark.parametrize(
    "change",
    [
        {"dueling": True},
        {"network": jaxrl.MLP(layer_norm=True)},
        {"rescale_obs": True},
        {"target": "clipped"},
    ],
    ids=str,
)
def test_a_state_is_refused_with_a_config_that_would_misread_it(change):
    state = random_state(dqn, SPEC, dqn.Config(**change))
    with pytest.raises(InputError, match=next(iter(change))):
        dqn.q_values(state, BATCH.obs, dqn.Config())


def test_a_preset_stretches_however_it_is_passed_but_keeps_changed_schedules():
    own = jaxrl.preset("dqn", "CartPole-v1", epsilon_steps=123)
    config = jaxrl.make_train("CartPole-v1", own, steps=10 * own.steps).setup.config
    assert (config.decay_steps, config.epsilon_steps) == (10 * own.config.decay_steps, 123)


def test_actions_follow_the_bounds_of_new_parameters():
    env, params = jaxrl.make_env("Pendulum-v1")
    config = jaxrl.td3.Config(network=jaxrl.MLP(()), learning_starts=0, exploration_std=9)
    run = jaxrl.make_train((env, params), config, 50)
    carry, _ = run.advance(run.init(key()), 1, env_params=params.replace(max_torque=8.0))
    assert jnp.abs(carry.envs.state.last_u).tolist() == [8]


def test_gymnax_wrappers_that_keep_observations_keep_the_spec():
    for name in "Catch-bsuite", "MaximizationBias-textbook":
        logged = jaxrl.make_env(name, wrappers=[purerl.LogWrapper])
        assert jaxrl.env_spec(logged) == jaxrl.env_spec(name)


def test_a_subclass_can_change_defaults_and_they_keep_their_checks():
    class Mine(dqn.Config):
        gamma = 0.5
        batch_size: int = 32

    assert (Mine().gamma, Mine().batch_size) == (0.5, 32)
    assert 32 not in jax.tree.leaves(Mine())  # it is still static
    with pytest.raises(InputError, match="gamma must be between"):
        Mine(gamma=2)


class Unregistered(dqn.Config):
    omega: float = 5.0


def init(config, spec=SPEC):
    return jax.eval_shape(lambda: dqn.init(key(), spec, config))


def cartpole():
    return jaxrl.make_env("CartPole-v1")[0]


def loss_with(targets):
    state = random_state(dqn, SPEC, dqn.Config())
    return jax.eval_shape(dqn.loss, state.params, state, BATCH, targets, dqn.Config())


MISTAKES = {
    "jaxrl.register": lambda: jaxrl.make_train("CartPole-v1", Unregistered(), 5_000),
    "would be ignored": lambda: jax.eval_shape(
        lambda x: dqn.Config(optimizer=optax.sgd(1), learning_rate=x), 1.0
    ),
    "schedule inside": lambda: init(dqn.Config(optimizer=optax.constant_schedule(1))),
    r"needs a dqn.Config\(\)": lambda: init(jaxrl.ppo.Config()),
    "needs a Spec": lambda: init(dqn.Config(), "CartPole-v1"),
    "targets must have shape": lambda: loss_with(np.zeros((4, 1))),
    "not a list": lambda: jaxrl.replay.add(
        jaxrl.replay.init(SPEC, 8, 4), BATCH.replace(reward=[1.0] * 4)
    ),
    r"not a dqn.State. The order is update\(key, state, batch, config\)": lambda: dqn.update(
        random_state(dqn, SPEC, dqn.Config()), key(), BATCH, dqn.Config()
    ),
    "config must be a dqn.Config, not a presets.Preset": lambda: dqn.act(
        key(), random_state(dqn, SPEC, dqn.Config()), BATCH.obs, jaxrl.preset("dqn", "CartPole-v1")
    ),
    "not a replay.Ring. The order is sample": lambda: jaxrl.replay.sample(
        jaxrl.replay.init(SPEC, 8), key(), 4
    ),
    r"not the class dqn.Config itself. The order is act\(": lambda: dqn.act(
        key(), random_state(dqn, SPEC, dqn.Config()), BATCH.obs, dqn.Config
    ),
    "key must be a random key": lambda: jaxrl.make_train("CartPole-v1", "dqn")(0),
    "spec must be a spec.Spec": lambda: jaxrl.replay.init("CartPole-v1", 4),
    "callback must be a function": lambda: jaxrl.train("CartPole-v1", "dqn", callback=3),
    "given by its path": lambda: jaxrl.load(None),
    "not key<": lambda: jaxrl.seed_key(jaxrl.seed_key(0)),
    "seed must be between": lambda: jaxrl.seed_key(jnp.int32(-1)),
    "by name": lambda: dqn.Config(0.99),
    "must not be above": lambda: jaxrl.Box(1, -1, (4,)),
    "Gymnasium": lambda: jaxrl.env_spec((gymnasium.make("CartPole-v1"), None)),
    "not this environment's": lambda: jaxrl.env_spec((cartpole(), {"gravity": 3})),
    "must list wrapper classes": lambda: jaxrl.make_env(
        "CartPole-v1", wrappers=wrappers.ClipReward
    ),
    "must turn an environment": lambda: jaxrl.make_env("CartPole-v1", wrappers=[wrappers.dqn_2013]),
    "belongs to the config": lambda: jaxrl.train("CartPole-v1", "dqn", learning_rate=0.1),
    "takes the carry": lambda: jaxrl.make_train("CartPole-v1", "dqn").advance(None, 1),
    "register takes": lambda: jaxrl.register(dqn),
    "with their labels": lambda: jaxrl.compare({"a": "runs/a"}),
    "whole number": lambda: jaxrl.seed_key(1.5),
    "at most": lambda: dqn.Config(batch_size=10**400),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_are_named(cause):
    with pytest.raises(InputError, match=cause):
        MISTAKES[cause]()
