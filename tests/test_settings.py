"""Configs are checked when built, and are pytrees whose leaves are the numbers a sweep can vary."""

import dataclasses
import pickle

import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import InputError, dqn


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gamma": 1.01}, "gamma must be between 0 and 1"),
        ({"gamma": -0.01}, "gamma must be between 0 and 1"),
        ({"gamma": np.nan}, "gamma must be a finite number"),
        ({"gamma": "0.9"}, "gamma must be a finite number"),
        ({"gamma": True}, "gamma must be a finite number"),
        ({"gamma": None}, "gamma must be a finite number"),
        ({"gamma": np.array([0.9, 1.5])}, "gamma must be between 0 and 1"),
        ({"learning_rate": np.inf}, "learning_rate must be a finite number"),
        ({"learning_rate": 1e39}, "learning_rate must be at most"),
        ({"learning_rate": -1e-3}, "learning_rate must be at least 0"),
        ({"epsilon_steps": 2**31}, "epsilon_steps must be at most"),
        ({"num_envs": 2.5}, "num_envs must be a whole number"),
        ({"num_envs": np.array([2, 4])}, "num_envs sets a size.*one plain number"),
        ({"target_period": 0}, "target_period must be at least 1"),
        ({"dueling": "no"}, "dueling must be true or false"),
        ({"target": "doubel"}, "target 'doubel'.*Did you mean 'double'"),
        ({"loss": "l1"}, "loss 'l1'.*huber, mse"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"network": (64, 64)}, "network must be a"),
        ({"optimizer": 3}, "optimizer must be a name or come from optax"),
        ({"optimizer": optax.sgd(0.1), "learning_rate": 0.5}, "learning_rate would be ignored"),
        ({"batch_size": 65, "buffer_size": 64}, "Lower batch_size or raise buffer_size"),
        ({"n_step": 9, "num_envs": 8, "buffer_size": 64}, "n_step.*Raise buffer_size"),
    ],
)
def test_bad_settings_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        dqn.Config(**values)
    with pytest.raises(InputError, match=message):
        dqn.Config().replace(**values)


def test_numbers_take_their_declared_type():
    config = dqn.Config(gamma=1, buffer_size=1e5, tau=np.float32(0.5), target_period=np.int64(7))
    values = config.gamma, config.buffer_size, config.tau, config.target_period
    assert values == (1, 100_000, 0.5, 7)
    assert [type(x) for x in values] == [float, int, float, int]


def test_only_sizes_and_choices_change_the_structure():
    def structure(**values):
        return jax.tree.structure(dqn.Config(**values))

    assert structure() == structure(
        gamma=0.5, learning_rate=0.1, tau=0.1, target_period=3, epsilon_steps=5, max_grad_norm=1
    )
    for change in [{"num_envs": 3}, {"n_step": 2}, {"target": "max"}, {"max_grad_norm": None}]:
        assert structure(**change) != structure()


def test_tracers_are_accepted_for_numbers_but_not_for_sizes():
    assert jax.eval_shape(lambda x: dqn.Config(gamma=x), 0.5).gamma.dtype == np.float32
    with pytest.raises(InputError, match="batch_size sets a size"):
        jax.eval_shape(lambda x: dqn.Config(batch_size=x), 4)


def test_configs_are_immutable_values():
    config = dqn.Config(network=jaxrl.MLP([8, 8]), gamma=0.5)
    assert {config} == {dqn.Config(network=jaxrl.MLP((8, 8)), gamma=0.5)}
    assert pickle.loads(pickle.dumps(config)) == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.gamma = 0.9


def test_a_users_config_is_checked_too():
    class Config(dqn.Config):
        bonus: float = jaxrl.setting(0.25, doc="A bonus.", low=0)

    assert len(jax.tree.leaves(Config())) == len(jax.tree.leaves(dqn.Config())) + 1
    with pytest.raises(InputError, match="bonus must be at least 0"):
        Config(bonus=-1)


def test_spaces_are_checked_and_compare_by_value():
    assert {jaxrl.Box(np.zeros(2), [1, 1], [2])} == {jaxrl.Box(0, 1, (2,))}
    assert jaxrl.Box(0, [1, 2], (2,)) != jaxrl.Box(0, 1, (2,))
    with pytest.raises(InputError, match="does not fit"):
        jaxrl.Box(0, [1, 2, 3], (2,))
    with pytest.raises(InputError, match="at least 1"):
        jaxrl.Discrete(0)
    with pytest.raises(InputError, match="A Spec holds"):
        jaxrl.Spec(jaxrl.Discrete(2), 2)


def test_preset_schedules_stretch_for_longer_runs_only():
    own = jaxrl.preset("dqn", "CartPole-v1")
    longer = jaxrl.preset("dqn", "CartPole-v1", steps=3 * own.steps).config
    assert longer.decay_steps == 3 * own.config.decay_steps
    assert longer.epsilon_steps == 3 * own.config.epsilon_steps
    assert jaxrl.preset("dqn", "CartPole-v1", steps=own.steps // 2).config == own.config
    changed = jaxrl.preset("dqn", "CartPole-v1", steps=3 * own.steps, epsilon_steps=7)
    assert changed.config == longer.replace(epsilon_steps=7)
