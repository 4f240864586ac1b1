"""The rollout and episode loops, against plain Python loops."""

import heapq
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from by_hand import random_state
from probes import Clock, ClockParams, assert_close, key, keys, two_steps

import jaxrl
from jaxrl import InputError, Transition, cem, q_learning, sarsa
from jaxrl.envs.adapt import make_task
from jaxrl.envs.make import NO_LIMIT
from jaxrl.loops import episodes, rollout
from jaxrl.loops.carry import Setup
from jaxrl.loops.run import advance_to, begin_log


def stacked(steps, axis=0):
    return jax.tree.map(lambda *x: np.stack(x, axis), *steps)


class Player:
    """One environment without chance in it, stepped from Python."""

    def __init__(self, env, params):
        self.env, self.params = env, params
        self.obs, self.state = env.reset(key(), params)

    def step(self, action):
        obs, self.state, reward, *flags, info = self.env.step(
            key(), self.state, action, self.params
        )
        step = Transition(self.obs, action, reward, info["final_observation"], *flags)
        self.obs = obs
        return jax.device_get(step)


@pytest.mark.parametrize(("algorithm", "length"), [(q_learning, 3), (sarsa, 1)])
def test_the_rollout_loop_matches_a_python_loop(algorithm, length):
    # Greedy actions from a table without ties make keys irrelevant.
    env = jaxrl.make_env("CliffWalking-textbook", {"max_steps_in_episode": 7})
    config = algorithm.Config(rollout_length=length, epsilon_start=0, epsilon_end=0, gamma=0.9)
    run = jaxrl.make_train(env, config, 60, log_episodes=10)
    state = random_state(algorithm, run.setup.task.spec, config)
    carry, metrics = jax.jit(lambda k: run.advance(run.init(k, state), 60 // length))(key())

    act, update, player, rewards = (
        jax.jit(algorithm.act),
        jax.jit(algorithm.update),
        Player(*env),
        [],
    )

    def choose():
        return np.asarray(act(key(), state, np.asarray(player.obs)[None], config)[0])[0]

    chosen = choose()
    for _ in range(60 // length):
        steps = []
        for _ in range(length):
            steps.append(player.step(chosen if algorithm is sarsa else choose()))
            if algorithm is sarsa:  # chosen before the update, and then really taken
                chosen = choose()
                steps[-1] = steps[-1].replace(next_action=chosen)
        rewards += [step.reward for step in steps]
        state, _ = update(key(), state, stacked([stacked(steps)], 1), config)
    assert_close(carry.state, state)
    returns = np.reshape(rewards[:56], (8, 7)).sum(1)
    assert_close(carry.history, np.r_[np.c_[returns, [7] * 8], np.full((2, 2), np.nan)])
    assert [metrics[x] for x in ("step", "episodes", "updates")] == [60, 8, 60]
    assert_close(metrics["train_return"], returns.mean())


class Stopper(Clock):
    """Action 1 ends the episode."""

    def step_env(self, key, state, action, params):
        obs, state, reward, _, info = super().step_env(key, state, action, params)
        return obs, state, reward, action == 1, info


STOPPER = Stopper(), ClockParams(max_steps_in_episode=6)


def test_the_episode_loop_matches_a_python_loop():
    config = cem.Config(network=jaxrl.MLP(()), population=5, num_envs=2, elite_fraction=0.4)
    run = jaxrl.make_train(STOPPER, config, 1)
    state = random_state(cem, run.setup.task.spec, config)
    layer = state.candidates["params"]["out"]  # each candidate stops at its own time
    layer["kernel"][:], layer["bias"][:] = [0, 1, 0], [[x, 0, -1] for x in (1.5, 9, -1, 3.5, 0.5)]
    carry, metrics = jax.jit(lambda k: run.advance(run.init(k, state), 1))(key())

    act, played = jax.jit(cem.act_in_episode), []
    for episode in np.arange(5, dtype="i4"):
        player, steps, running = Player(*STOPPER), [], True
        for _ in range(6):
            action, _ = act(key(), state, np.asarray(player.obs)[None], config, episode[None])
            steps.append(player.step(np.asarray(action)[0]).replace(mask=running))
            running &= not (steps[-1].terminated or steps[-1].truncated)
        played.append(stacked(steps))
    new, expected = jax.jit(cem.update)(key(), state, stacked(played, 1), config)
    assert_close(carry.state.search, new.search)
    assert_close([metrics[name] for name in expected._fields], list(expected))
    assert metrics["step"] == 3 + 6 + 1 + 5 + 2


class Recording(NamedTuple):
    lengths: Any
    batch: Any


class QueueConfig(jaxrl.EpisodeConfig):
    batch_episodes: int = jaxrl.setting(7, doc="Episodes in a batch.", static=True)


def queue_run(num_envs, steps=1):
    """Episode i stops after `state.lengths[i]` steps, and the state keeps the last batch."""

    def init(key, spec, config):
        return Recording(jnp.full(7, 3), jnp.zeros((6, 6, 7)))

    def act_in_episode(key, state, obs, config, episode):
        return jnp.int32(obs[:, 0] + 1 >= state.lengths[episode]), None

    def update(key, state, batch, config):
        fields = batch.mask, batch.obs[..., 0], batch.next_obs[..., 0], batch.reward
        seen = jnp.float32(jnp.stack([*fields, batch.terminated, batch.truncated]))
        return state._replace(batch=seen), {"reward": batch.reward.sum()}

    algorithm = jaxrl.Algorithm("queue", QueueConfig, init, None, update, None, act_in_episode)
    task, config = make_task(STOPPER), QueueConfig(num_envs=num_envs)
    return jaxrl.Run(Setup(task, config, algorithm, episodes.LOOP, 6, 10), steps)


@pytest.mark.parametrize("num_envs", [3, 20])
def test_the_queue_plays_exactly_a_batch_of_whole_episodes(num_envs):
    # Runs of one vmap finish at different times. 99 meets the time limit of 6.
    wanted = np.int32([[1, 99, 2, 1, 1, 4, 99], [1] * 7, [2, 2, 2, 5, 1, 1, 3]])
    run = queue_run(num_envs)

    def two_batches(key, lengths):
        return run.advance(run.init(key, Recording(lengths, jnp.zeros((6, 6, 7)))), 2)

    carries, metrics = jax.device_get(jax.jit(jax.vmap(two_batches))(keys(3), wanted))
    for index, lengths in enumerate(np.minimum(wanted, 6)):
        time, (mask, *fields) = np.arange(6)[:, None], carries.state.batch[index]
        last, cut = time + 1 == lengths, wanted[index] > 6
        assert (mask == (time < lengths)).all()
        for found, expected in zip(
            fields, [time, time + 1, time + 1, last & ~cut, last & cut], strict=True
        ):
            assert (mask * (found - expected) == 0).all()
        free_at = [0] * min(num_envs, 7)
        for length in lengths:
            heapq.heapreplace(free_at, free_at[0] + length)
        returns = lengths * (lengths + 1) / 2
        expected = {
            "idle_share": 1 - lengths.sum() / (max(free_at) * len(free_at)),
            "step": 2 * lengths.sum(),
            "episodes": 14,
            "updates": 2,
            "train_return": returns.mean(),
            "episode_length": lengths.mean(),
        }
        assert_close({name: metrics[name][index] for name in expected}, expected)
        assert_close(carries.history[index], np.tile(np.c_[returns, lengths], (2, 1))[:10])


@pytest.mark.parametrize("shared_luck", [False, True])
def test_shared_luck_gives_every_episode_the_same_chance_events(shared_luck):
    config = cem.Config(network=jaxrl.MLP(()), population=6, num_envs=6, shared_luck=shared_luck)
    run = jaxrl.make_train(two_steps(noise=1), config, 24, log_episodes=12)
    returns = np.asarray(jax.jit(run)(key())[1]["episode_returns"])
    assert len(np.unique(returns)) == (2 if shared_luck else 12)


def test_vmapped_runs_share_their_place_in_the_ring():
    config = jaxrl.dqn.Config(network=jaxrl.MLP(()), num_envs=2, replay_ratio=1, learning_starts=4)
    run = jaxrl.make_train(STOPPER, config, 20)

    def place(carry):
        carry, _ = advance_to(run.setup, *begin_log(run.setup, carry, np.int32([20])), 4, 20)
        return carry.memory.cursor, carry.step

    # With no output axis, `vmap` refuses any value that it holds for each run.
    places = jax.jit(lambda keys: jax.vmap(place, out_axes=None)(jax.vmap(run.init)(keys)))
    assert places(keys(3)) == (10, 20)


@pytest.fixture(scope="module")
def three_batches():
    """The metrics of a run of 50 steps, in batches of 21."""
    return jax.device_get(jax.jit(queue_run(3, steps=50))(key())[1])


def test_an_episodic_run_stops_within_one_batch_of_its_steps(three_batches):
    assert [three_batches[x].max() for x in ("step", "episodes", "updates")] == [63, 21, 3]
    assert_close(three_batches["episode_returns"], np.full(10, 6))
    assert_close(three_batches["episode_lengths"], np.full(10, 3))


def test_an_episodic_runs_counters_never_fall_back_to_zero(three_batches):
    assert [three_batches[x][-1] for x in ("step", "episodes", "updates")] == [63, 21, 3]
    assert (np.diff(three_batches["step"]) >= 0).all()


class NextActionConfig(jaxrl.RolloutConfig):
    needs_next_action = True


@pytest.mark.parametrize(
    "config",
    [
        NextActionConfig(num_envs=2, rollout_length=4),
        jaxrl.RolloutConfig(num_envs=2, rollout_length=4, noise_period=3),
    ],
)
def test_a_rollout_carries_what_acting_saw_and_chose(config):
    def act(key, state, obs, config, step):
        noise = jax.random.uniform(key, (2,))
        return jnp.int32(3 * noise), jnp.stack([noise, jnp.full(2, step), obs[:, 0]], 1)

    def update(key, state, batch, config):
        after = batch.action if batch.next_action is None else batch.next_action
        seen = jnp.dstack([batch.extras, batch.obs, batch.next_obs, batch.action, after])
        return jnp.concatenate([state[4:], seen]), {}

    algorithm = jaxrl.Algorithm("spy", type(config), lambda *_: jnp.zeros((12, 2, 7)), act, update)
    task = make_task((Clock(), ClockParams(max_steps_in_episode=5)))
    run = jaxrl.Run(Setup(task, config, algorithm, rollout.LOOP, 0, 0), 24)
    noise, step, seen, obs, next_obs, action, after = np.asarray(jax.jit(run)(key())[0]).T
    time = np.tile(np.arange(12), (2, 1))
    assert_close((step, seen, obs, next_obs), (2 * time, time % 5, time % 5, time % 5 + 1))
    assert (action == np.floor(3 * noise)).all()
    period = config.noise_period or 1
    assert (
        len(np.unique(noise)) == 24 // period
        and (noise == noise[:, ::period].repeat(period, 1)).all()
    )
    if config.needs_next_action:
        assert (after[:, :-1] == action[:, 1:]).all()


@pytest.mark.parametrize(
    ("algorithm", "settings", "env", "advice"),
    [
        ("dyna_q", {}, "CartPole-v1", "sarsa or q_learning with TileCoding"),
        ("sarsa", {"network": jaxrl.Table()}, "CartPole-v1", "finitely many states.*TileCoding"),
        ("sarsa", {"network": jaxrl.TileCoding()}, "CartPole-v1", "needs bounds.*MLP"),
        ("sarsa", {"network": jaxrl.Fourier()}, "Catch-bsuite", "features here.*MLP"),
        ("sarsa", {"optimizer": "adam"}, "DynaMaze-textbook", "plain SGD"),
        ("sarsa", {"weight_decay": 0.1}, "DynaMaze-textbook", "plain SGD"),
        ("dqn", {"head": "c51", "value_max": 1, "normalize_rewards": True}, "CartPole-v1", "units"),
        ("q_learning", {}, "Pendulum-v1", "discrete actions.*sac"),
        ("pqn", {}, "Pendulum-v1", "discrete actions.*ppo"),
        ("sac", {}, "CartPole-v1", "continuous actions.*dqn"),
        ("td3", {}, "CartPole-v1", "continuous actions.*dqn"),
        ("dyna", {}, "DynaMaze-textbook", "dyna_q"),
        ("prediction", {"true_values": (1, 2)}, "DynaMaze-textbook", "a number for each state"),
        *[(x, {}, None, "no episode limit.*a2c") for x in ("reinforce", "cem", "prediction")],
    ],
)
def test_an_algorithm_refuses_what_it_cannot_work_on_and_names_what_would(
    algorithm, settings, env, advice
):
    env = env or (Clock(), ClockParams(max_steps_in_episode=NO_LIMIT))
    with pytest.raises(InputError, match=advice):
        jaxrl.make_train(env, getattr(jaxrl, algorithm).Config(**settings), 10_000)


def test_a_warm_start_continues_no_episode_and_no_schedule():
    def restarted(config, change):
        run = jaxrl.make_train("CartPole-v1", config, 100_000)
        return jax.jit(lambda key: run.init(key, change(run.init(key).state)).state)(key())

    def mid_episode(state):
        return state.replace(normalizer=state.normalizer._replace(running_return=np.ones(2, "f4")))

    state = restarted(jaxrl.a2c.Config(num_envs=2, normalize_rewards=True), mid_episode)
    assert state.normalizer.running_return.tolist() == [0, 0]

    def late(state):
        return state.replace(search=state.search._replace(generation=np.int32(31)))

    assert restarted(jaxrl.cem.Config(), late).search.generation == 0


def test_a_run_is_refused_if_its_updates_would_overflow():
    config = jaxrl.dyna_q.Config(num_envs=64, planning_steps=50)
    jaxrl.make_train("DynaMaze-textbook", config, 42_000_000)  # 51 updates a step: 2.142e9
    with pytest.raises(InputError, match="counts at most"):
        jaxrl.make_train("DynaMaze-textbook", config, 43_000_000)
