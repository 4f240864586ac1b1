"""gymnax's tasks and users' own, as the loops see them."""

import dataclasses

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, minatar, spaces
from probes import Clock, ClockParams, assert_close, key, play

import jaxrl
from jaxrl import Box, Discrete, InputError, dqn
from jaxrl.envs.adapt import make_task

# name: the observation's shape and stored dtype, and the number of actions
DISCRETE = {
    "CartPole-v1": ((4,), "f4", 2),
    "Acrobot-v1": ((6,), "f4", 3),
    "MountainCar-v0": ((2,), "f4", 3),
    "Asterix-MinAtar": ((10, 10, 4), "?", 5),
    "Breakout-MinAtar": ((10, 10, 4), "?", 3),
    "Freeway-MinAtar": ((10, 10, 7), "?", 3),
    "Seaquest-MinAtar": ((10, 10, 10), "?", 6),
    "SpaceInvaders-MinAtar": ((10, 10, 6), "?", 4),
    "Catch-bsuite": ((10, 5), "?", 3),
    "DeepSea-bsuite": ((8, 8), "?", 2),
    "MemoryChain-bsuite": ((3,), "f4", 2),
    "UmbrellaChain-bsuite": ((3,), "f4", 2),  # declares 0 to 1, and emits fractions
    "DiscountingChain-bsuite": ((2,), "f4", 5),
    "SimpleBandit-bsuite": ((1, 1), "f4", 11),
    "Snake-misc": ((10, 10, 3), "?", 4),
    "FourRooms-misc": ((4,), "i4", 4),
    "MetaMaze-misc": ((15,), "f4", 4),
    "BernoulliBandit-misc": ((4,), "f4", 2),
    "GaussianBandit-misc": ((4,), "f4", 2),
    "Pong-misc": ((30, 40, 3), "f4", 3),
    "FrozenLake-misc": ((), "i4", 4),
}
TINY = dqn.Config(
    network=jaxrl.MLP(()),
    optimizer="sgd",
    max_grad_norm=None,
    target="max",
    num_envs=2,
    replay_ratio=0.5,
    batch_size=2,
    buffer_size=8,
    learning_starts=8,
)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_discrete_task_has_its_true_spec_and_its_run_traces(name):
    spec = jaxrl.env_spec(name)
    assert (spec.obs.shape, spec.obs.dtype, spec.action.n) == DISCRETE[name]
    state, metrics = jax.eval_shape(jaxrl.make_train(name, TINY, steps=14), key())
    assert (state.spec.obs, state.spec.action) == (spec.obs, spec.action)
    assert metrics["train_return"].shape == (3,)


def test_an_index_observation_is_discrete():
    assert jaxrl.env_spec("FrozenLake-misc").obs == Discrete(16)
    assert jaxrl.env_spec("Pendulum-v1").action == Box(-2, 2, (1,))


@pytest.mark.parametrize("name", [name for name, row in DISCRETE.items() if row[1] == "?"])
def test_a_task_stored_as_bits_emits_only_bits(name):
    env, params = jaxrl.make_env(name)

    def seen(key):  # `step_env` compiles much faster than `step`, and shows the same frames
        def step(state, inputs):
            obs, state, _, terminated, _ = env.step_env(inputs[0], state, inputs[1], params)
            state = jax.tree.map(lambda a, b: jnp.where(terminated, a, b), start, state)
            return state, obs

        start = env.reset_env(key, params)[1]
        return jax.lax.scan(step, start, (jax.random.split(key, len(actions)), actions))[1]

    actions = np.random.default_rng(0).integers(DISCRETE[name][2], size=2_000, dtype="i4")
    assert set(np.unique(jax.jit(seen)(key()))) == {0, 1}


def test_a_subclass_of_a_binary_task_is_not_assumed_binary():
    class Dimmed(minatar.MinBreakout):
        def get_obs(self, *args, **kwargs):
            return super().get_obs(*args, **kwargs) / 2

    assert jaxrl.env_spec((Dimmed(), None)).obs.dtype == np.float32


def test_a_users_observations_reach_replay_unchanged():
    def show(time):
        return {
            "vector": jnp.stack([time / 4, -time / 4]),
            "image": jnp.full((3, 3, 1), 80 * time, jnp.uint8),
            "index": time,
            "flags": jnp.arange(3) < time,
        }

    declared = {
        "vector": spaces.Box(-1, 1, (2,)),
        "image": spaces.Box(0, 255, (3, 3, 1), jnp.float32),  # declared dtypes are often wrong
        "index": spaces.Discrete(4),
        "flags": spaces.Box(0, 1, (3,)),
    }
    env = Clock(show, spaces.Dict(declared)), ClockParams(max_steps_in_episode=3)
    assert jaxrl.env_spec(env).obs == {
        "vector": Box(-1, 1, (2,)),
        "image": Box(0, 255, (3, 3, 1), np.uint8),
        "index": Discrete(4),
        "flags": Box(0, 1, (3,), bool),
    }
    run = jaxrl.make_train(env, TINY.replace(network=None), steps=10)
    stored = jax.jit(lambda k: jaxrl.replay.take(run.init(k).memory, np.arange(0, 8, 2)))(key())
    shown = jax.jit(jax.vmap(show))
    assert_close(stored.obs, shown(np.int32([0, 1, 2, 0])), 0)
    # A time limit stores the episode's last observation, not the reset one, and is no termination.
    assert_close(stored.next_obs, shown(np.int32([1, 2, 3, 1])), 0)
    assert stored.truncated.tolist() == [False, False, True, False]
    assert not np.any(stored.terminated)


@pytest.mark.parametrize(
    ("show", "declared", "expected"),
    [
        (lambda t: jnp.zeros(5), spaces.Box(0, 1, (2,)), Box(-np.inf, np.inf, (5,))),
        (lambda t: t, spaces.Discrete(7), Discrete(7)),
        (
            lambda t: jnp.zeros((5, 5, 3), jnp.uint8),
            spaces.Box(0, 255, (5, 5, 3)),
            Box(0, 255, (5, 5, 3), np.uint8),
        ),
    ],
    ids=["misdeclared vector", "integer", "image"],
)
def test_a_users_environment_runs_with_the_default_network(show, declared, expected):
    run = jaxrl.make_train((Clock(show, declared), None), TINY.replace(network=None), steps=10)
    spec = jax.eval_shape(run, key())[0].spec
    assert (spec.obs, spec.action) == (expected, Discrete(3))


def test_an_inherited_limit_of_one_step_is_refused():
    class Forgetful(Clock):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state, action, ClockParams())

    with pytest.raises(InputError, match="Declare max_steps_in_episode"):
        jaxrl.env_spec((Forgetful(), environment.EnvParams()))


def test_a_step_that_hides_truncation_is_refused():
    class Old(Clock):
        def step(self, *args):
            obs, state, reward, terminated, truncated, info = super().step(*args)
            return obs, state, reward, terminated | truncated, info

    with pytest.raises(InputError, match=r"five values|truncated"):
        jaxrl.env_spec((Old(), None))


@pytest.mark.parametrize(
    ("changes", "total_mass", "polemass_length"),
    [
        ({"masspole": 0.4}, 1.4, 0.2),
        ({"masscart": 3}, 3.1, 0.05),
        ({"length": 2}, 1.1, 0.2),
        ({"masspole": 0.4, "total_mass": 9}, 9, 0.2),
    ],
)
def test_cartpoles_derived_parameters_follow(changes, total_mass, polemass_length):
    _, params = jaxrl.make_env("CartPole-v1", changes)
    assert_close((params.total_mass, params.polemass_length), (total_mass, polemass_length))


def test_a_changed_parameter_keeps_its_type_and_the_environment_object():
    env, params = jaxrl.make_env("CartPole-v1", {"gravity": 3, "max_steps_in_episode": 1e2})
    assert env is jaxrl.make_env("CartPole-v1")[0]
    assert [type(params.gravity), type(params.max_steps_in_episode)] == [float, int]
    defaults = gymnax.make("CartPole-v1")[1]
    assert params == dataclasses.replace(defaults, gravity=3.0, max_steps_in_episode=100)


def test_continuous_actions_are_clipped_for_the_environment_only():
    class Echo(Clock):
        def step_env(self, key, state, action, params):
            obs, state, _, terminated, info = super().step_env(key, state, action, params)
            return obs, state, action, terminated, info

    task = make_task((Echo(actions=spaces.Box(-1, 1, (1,))), None))
    step = jax.jit(lambda k, action: task.step(k, task.reset(k, 2), action)[1])
    transition = step(key(), np.float32([[5], [-0.5]]))
    assert transition.reward.tolist() == [1, -0.5]
    assert transition.action.tolist() == [[5], [-0.5]]


def test_the_time_limit_can_be_changed():
    _, steps = play(*jaxrl.make_env("CartPole-v1", {"max_steps_in_episode": 2}), [0, 1, 0, 1])
    assert steps["truncated"].tolist() == [False, True, False, True]
    assert not steps["terminated"].any()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cartpole", {}, "Did you mean 'CartPole-v1'"),
        ("MNISTBandit-bsuite", {}, "downloads data"),
        ("CartPole-v1", {"params": {"gravty": 1}}, "Did you mean 'gravity'"),
        ("CartPole-v1", {"params": {"gravity": np.nan}}, "gravity must be a finite number"),
        ("CartPole-v1", {"params": {"max_steps_in_episode": 0}}, "must be at least 1"),
        ("CartPole-v1", {"published_protocol": True}, "is for MinAtar"),
        ("DeepSea-bsuite", {"sise": 4}, "Its arguments.*size"),
    ],
)
def test_bad_environments_are_refused(name, arguments, message):
    with pytest.raises(InputError, match=message):
        jaxrl.make_env(name, **arguments)
