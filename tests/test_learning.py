"""The deep algorithms learn real tasks, in a fraction of their presets' steps."""

import jax
import pytest
from probes import assert_close, key, table

import jaxrl


@pytest.mark.parametrize(
    ("algorithm", "env", "steps", "bar"),
    [  # random actions score about 22 and -1,200
        ("ppo", "CartPole-v1", 30_000, 300),
        ("pqn", "CartPole-v1", 150_000, 120),
        ("sac", "Pendulum-v1", 8_000, -300),
        ("td3", "Pendulum-v1", 8_000, -300),
    ],
)
@pytest.mark.long
def test_a_preset_learns(algorithm, env, steps, bar):
    assert jaxrl.train(env, algorithm, steps, seeds=2, progress=False).scores().mean() > bar


def test_values_of_normalized_rewards_come_back_in_the_environments_own():
    config = jaxrl.dqn.Config(
        network=jaxrl.MLP(()),
        normalize_rewards=True,
        gamma=0.5,
        learning_rate=0.03,
        target_period=9,
    )
    state, _ = jax.jit(jaxrl.make_train(table(reward=3e4), config, 12_000))(key())
    assert_close(jaxrl.dqn.value(state, key()[:1], config)[0] / 6e4, 1, 0.02)
