"""Older environments, whose `step` returns five values, through `FiveValueAdapter`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import jaxrl


@dataclasses.dataclass(frozen=True)
class NeverResets:
    """Counts its steps, pays 1 for each, and is done from step `length` on."""

    length: int
    default_params = None

    def action_space(self, params):
        return spaces.Discrete(1)

    def observation_space(self, params):
        return spaces.Discrete(8)

    def reset(self, key, params):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, count, action, params):
        return count + 1, count + 1, jnp.float32(1), count + 1 >= self.length, {"own": count}


class ResetsLate(NeverResets):
    """Spends the step after `done` on resetting, for no reward."""

    def step(self, key, count, action, params):
        resetting = (*self.reset(key, params), 0.0, False, {"own": count})
        stepping = super().step(key, count, action, params)
        return jax.tree.map(lambda a, b: jnp.where(count >= self.length, a, b), resetting, stepping)


class HidesLastObs(NeverResets):
    """Returns the next episode's first observation along with `done`."""

    def step(self, key, count, action, params):
        _, count, reward, done, info = super().step(key, count, action, params)
        count = jnp.where(done, 0, count)
        return count, count, reward, done, info


class ResetsOnDone(HidesLastObs):
    """The same, with the step before the reset on offer, as in gymnax 0.0.9."""

    step_env = NeverResets.step


KINDS = [NeverResets, ResetsLate, ResetsOnDone]


def adapted(kind, length, time_limit):
    resets = issubclass(kind, HidesLastObs)
    return jaxrl.FiveValueAdapter(kind(length), time_limit=time_limit, resets_on_done=resets)


def six_steps(env):
    def step(state, key):
        obs, state, reward, terminated, truncated, info = env.step(key, state, 0)
        return state, dict(info, obs=obs, reward=reward, terminated=terminated, truncated=truncated)

    key = jax.random.key(0)
    _, columns = jax.lax.scan(step, env.reset(key)[1], jax.random.split(key, 6))
    return {name: column.tolist() for name, column in columns.items()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("length", "time_limit", "ending", "other"),
    [
        (3, None, "terminated", "truncated"),
        (3, 5, "terminated", "truncated"),
        (3, 3, "truncated", "terminated"),
        (7, 3, "truncated", "terminated"),  # a limit that only the adapter enforces
    ],
)
def test_episodes_follow_each_other_with_no_step_between(kind, length, time_limit, ending, other):
    steps = six_steps(adapted(kind, length, time_limit))
    assert steps["obs"] == [1, 2, 0] * 2
    assert steps["reward"] == [1] * 6
    assert steps[ending] == [False, False, True] * 2
    assert not any(steps[other])
    assert steps["own"] == [0, 1, 2] * 2
    if (kind, time_limit) != (ResetsOnDone, None):  # where nothing bootstraps from it
        assert steps["final_observation"] == [1, 2, 3] * 2


@pytest.mark.parametrize(
    ("kind", "time_limit", "expected"), [*((kind, 3, 6) for kind in KINDS), (HidesLastObs, None, 1)]
)
def test_only_a_time_limit_bootstraps_and_from_the_true_last_observation(
    kind, time_limit, expected
):
    """Observation 3 is worth 10 and observation 0 nothing, so step 3 has target 1 + 0.5 * 10."""
    config = jaxrl.q_learning.Config(gamma=0.5, learning_rate=1.0)
    run = jaxrl.make_train((adapted(kind, 3, time_limit), None), config, steps=3)

    @jax.jit
    def learned(key):
        state = run.init(key).state
        (table,) = state.estimates
        state = state.replace(estimates=(table._replace(params=table.params.at[3].set(10)),))
        carry, _ = run.advance(run.init(key, state), 3)
        return jaxrl.q_learning.value(carry.state, jnp.arange(3), config)

    np.testing.assert_allclose(learned(jax.random.key(0)), [1, 1, expected])


def test_episodic_methods_take_the_adapters_limit():
    config = jaxrl.reinforce.Config()
    assert jaxrl.make_train((adapted(ResetsLate, 7, 3), None), config, 100).setup.horizon == 3


@pytest.mark.parametrize("kind", KINDS)
def test_an_environment_without_the_adapter_is_told_its_name(kind):
    with pytest.raises(jaxrl.InputError, match=r"five values.*jaxrl\.FiveValueAdapter"):
        jaxrl.train((kind(3), None), "ppo")


def test_a_time_limit_whose_last_observation_is_lost_is_refused():
    with pytest.raises(jaxrl.InputError, match="without automatic resets"):
        adapted(HidesLastObs, 3, 3)


@pytest.mark.parametrize("time_limit", [0, -1, 2.5, "long"])
def test_a_bad_time_limit_is_refused(time_limit):
    with pytest.raises(jaxrl.InputError, match="time_limit"):
        adapted(NeverResets, 3, time_limit)
