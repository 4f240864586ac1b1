"""Declared spaces are honoured: what a network sees, and what an environment receives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.environments import environment
from gymnax.environments import spaces as gymnax_spaces
from gymnax.wrappers import FlattenObservationWrapper
from probes import Clock, ClockParams, assert_close, key

import jaxrl
from jaxrl import InputError, dqn, ppo
from jaxrl.envs.adapt import make_task


def network_input(env):
    task = make_task((env, ClockParams()))
    return dqn.encoded(task.spec, task.reset(key(), 1).obs, dqn.Config())[0]


@pytest.mark.parametrize(
    ("shape", "high", "dtype", "value", "expected"),
    [
        ((3, 3), 1, np.uint8, 1, 1),
        ((3, 3), 9, np.uint8, 9, 9),
        ((3, 3), 255, np.uint8, 51, 0.2),
        ((128,), 255, np.uint8, 51, 0.2),
        ((3, 3, 1), 1, np.float32, 51, 0.2),  # bytes, although they were declared to be small
    ],
)
def test_bytes_are_scaled_by_their_range_and_not_by_their_shape(
    shape, high, dtype, value, expected
):
    space = gymnax_spaces.Box(0, high, shape, dtype)
    env = Clock(lambda _: jnp.full(shape, value, jnp.uint8), space)
    assert_close(network_input(env), np.full(shape, expected))
    assert_close(network_input(FlattenObservationWrapper(env)), np.full(np.prod(shape), expected))


def test_an_observed_index_counts_from_its_start():
    env = Clock(lambda time: time - 1, spaces.Discrete(3, start=-1))
    assert network_input(env).tolist() == [1, 0, 0]
    assert jaxrl.Table().row(jaxrl.env_spec((env, ClockParams())), np.int32(1)) == 2


class Aim(Clock):
    """One step, which costs the action's distance from `best`."""

    def __init__(self, actions, best):
        super().__init__(actions=actions)
        self.best = best

    def step_env(self, key, state, action, params):
        assert (action.shape, action.dtype.kind) == (self.actions.shape, self.actions.dtype.kind)
        miss = jnp.abs(action - np.array(self.best)).sum()
        return self.show(1), environment.EnvState(state.time + 1), -miss, True, {}


@pytest.mark.parametrize(
    ("actions", "best"),
    [
        (spaces.Discrete(3, start=-1), -1),
        (spaces.MultiBinary(3), [1, 0, 1]),
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), [6, -1]),
        (spaces.Box(0, 4, (2,), np.int32), [4, 1]),
        (spaces.Box(10, np.inf, (1,)), [13]),
    ],
    ids=str,
)
def test_the_best_action_of_any_space_is_learned(actions, best):
    config = ppo.Config(network=jaxrl.MLP(()), learning_rate=0.02, rollout_length=16, epochs=2)
    env = Aim(actions, best), ClockParams()
    result = jaxrl.train(env, config, 6_000, greedy=True, eval_episodes=1, progress=False)
    action = np.asarray(result.policy()(key(), np.zeros(1, "f4")))
    assert actions.contains(action.astype(actions.dtype))
    np.testing.assert_allclose(action, best, atol=0.2)
    assert result.runs["final_return"][0] == pytest.approx(0, abs=0.2)


def test_bounds_for_each_element_of_a_matrix_are_kept():
    low = -np.arange(6, dtype=np.float32).reshape(2, 3)
    env = Clock(lambda time: jax.numpy.zeros((2, 3)), spaces.Box(low, 1, (2, 3)))
    assert_close(jaxrl.env_spec((env, ClockParams())).obs.bounds[0], low)


def test_many_switches_stay_apart_and_an_unknown_space_is_refused():
    spec = jaxrl.env_spec((Clock(actions=spaces.MultiBinary(40)), ClockParams()))
    assert spec.action.counts == (2,) * 40 and spec.combined() == spec
    with pytest.raises(InputError, match="action space must be"):
        jaxrl.env_spec((Clock(actions=spaces.Text(3)), ClockParams()))


def test_a_policy_starts_inside_a_lone_bound():
    box = jaxrl.Box([10, -np.inf, -np.inf, 2, 0], [np.inf, -3, np.inf, 2, 4], (5,))
    assert box.from_unit(np.zeros(5)).tolist() == [11, -4, 0, 2, 2]


def test_traced_bounds_give_the_run_that_plain_ones_do():
    env, params = jaxrl.make_env("Pendulum-v1", {"max_steps_in_episode": 8})
    config = jaxrl.a2c.Config(network=jaxrl.MLP(()), rollout_length=8)

    def returns(torque):
        run = jaxrl.make_train((env, params.replace(max_torque=torque)), config, 256)
        return run(key())[1]["train_return"]

    weak, strong = jax.jit(jax.vmap(returns))(np.float32([0.5, 30]))
    assert_close(strong, jax.jit(lambda: returns(30.0))(), 1e-3)
    assert np.abs(weak - strong).min() > 1


@pytest.mark.parametrize(
    ("name", "limit", "terminates"),
    [
        ("DiscountingChain-bsuite", 100, True),
        ("BernoulliBandit-misc", 100, True),
        ("GaussianBandit-misc", 100, True),
        ("PointRobot-misc", 100, True),
        ("MetaMaze-misc", 20, True),
        ("Freeway-MinAtar", 2_500, False),
        ("Pendulum-v1", 200, False),
    ],
)
@pytest.mark.long
def test_a_task_ends_for_good_only_where_it_shows_the_time(name, limit, terminates):
    task = make_task(jaxrl.make_env(name, {"max_steps_in_episode": limit}))

    def step(envs, _):
        envs, transition, _ = task.step(key(), envs, 0 * task.spec.action.sample(key(), 1))
        return envs, (transition.done[0], transition.terminated[0])

    done, terminated = jax.lax.scan(step, task.reset(key(), 1), length=limit)[1]
    assert (np.flatnonzero(done).tolist(), terminated[-1]) == ([limit - 1], terminates)
