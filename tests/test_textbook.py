"""The textbook tasks' rules, and small versions of the book's experiments."""

import jax
import numpy as np
import pytest
from probes import assert_close, key, keys, play

import jaxrl
from jaxrl import dyna_q, q_learning, reinforce, sarsa
from jaxrl.envs.textbook import EnvState

EPSILON = {"epsilon_start": 0.1, "epsilon_end": 0.1}


def moves(name, position, action, clock=0):
    """The next positions, rewards and terminations, for arrays of states and actions."""
    env, params = jaxrl.make_env(f"{name}-textbook")
    position, action, clock = np.int32(np.broadcast_arrays(position, action, clock))

    def one(key, position, action, clock):
        _, state, reward, terminated, _ = env.step_env(
            key, EnvState(0, position, clock), action, params
        )
        return state.position, reward, terminated

    inputs = (x.ravel() for x in (position, action, clock))
    outputs = jax.jit(jax.vmap(one))(keys(position.size), *inputs)
    return [np.reshape(np.asarray(x), position.shape) for x in outputs]


def barrier(first, last):
    return {(3, column) for column in range(first, last + 1)}


DYNA_WALLS = {(1, 2), (2, 2), (3, 2), (4, 5), (0, 7), (1, 7), (2, 7)}


@pytest.mark.parametrize(
    ("name", "start", "walls_at"),
    [
        ("DynaMaze", (2, 0), {0: DYNA_WALLS, 9_999: DYNA_WALLS}),
        ("BlockingMaze", (5, 3), {999: barrier(0, 7), 1_000: barrier(1, 8)}),
        ("ShortcutMaze", (5, 3), {2_999: barrier(1, 8), 3_000: barrier(1, 7)}),
        ("CliffWalking", (3, 0), {0: set()}),
    ],
)
def test_every_move_in_a_grid(name, start, walls_at):
    is_cliff = name == "CliffWalking"
    (height, width), goal = ((4, 12), (3, 11)) if is_cliff else ((6, 9), (0, 8))
    clocks, cells = np.array([*walls_at]), np.arange(height * width)
    found = np.stack(moves(name, cells[:, None], np.arange(4), clocks[:, None, None]), -1)
    assert jaxrl.make_env(f"{name}-textbook")[0].start == start[0] * width + start[1]
    for table, walls in zip(found, walls_at.values(), strict=True):
        for cell, action in np.ndindex(len(cells), 4):
            here, (down, right) = divmod(cell, width), [(-1, 0), (0, 1), (1, 0), (0, -1)][action]
            if here in walls or here == goal or (is_cliff and cell > 36):
                continue
            there = here[0] + down, here[1] + right
            if there in walls or not (0 <= there[0] < height and 0 <= there[1] < width):
                there = here
            reward = -1 if is_cliff else there == goal
            if is_cliff and there[0] == 3 and 0 < there[1] < 11:
                there, reward = start, -100
            assert [*table[cell, action]] == [there[0] * width + there[1], reward, there == goal]


def test_a_maze_changes_by_the_steps_of_all_episodes():
    short_path = [1] * 5 + [0] * 5
    env, params = jaxrl.make_env("BlockingMaze-textbook", {"change_at": 20})
    _, steps = play(env, params, short_path * 3)
    assert np.flatnonzero(steps["reward"]).tolist() == [9, 19]


def test_the_random_walk_and_its_solution():
    position, reward, ended = moves("RandomWalk", np.array([[499], [20], [979]]), np.zeros(8_000))
    assert set(position[0] - 499) == set(range(-100, 101)) - {0} and not ended[0].any()
    assert_close(reward.mean(1), np.array([0, -0.4, 0.4]), 0.015)
    assert (ended == (reward != 0)).all()

    values, visits = jaxrl.make_env("RandomWalk-textbook")[0].solve()
    kernel = np.r_[np.ones(100), 0, np.ones(100)] / 200
    assert_close(np.convolve(np.r_[-np.ones(100), values, np.ones(100)], kernel, "valid"), values)
    restarts = visits - np.convolve(visits, kernel, "same")
    assert np.flatnonzero(np.abs(restarts) > 1e-12).tolist() == [499]
    assert (visits.sum(), visits[499]) == pytest.approx((1, 0.0137), abs=1e-4)  # figure 9.1


def test_the_short_corridor_swaps_its_actions_in_the_second_state():
    position, reward, ended = moves("ShortCorridor", np.arange(3)[:, None], np.arange(2))
    assert position.tolist() == [[0, 1], [2, 0], [1, 3]]
    assert (reward == -1).all() and (ended == (position == 3)).all()


def test_the_maximization_bias_task():
    action = np.arange(10_000) % 10
    position, reward, ended = moves("MaximizationBias", np.arange(2)[:, None], action)
    assert (position[0, action == 0] == 1).all() and not reward[0].any()
    assert (ended[0] == action % 2).all() and ended[1].all()
    assert_close((reward[1].mean(), reward[1].std()), (-0.1, 1), 0.03)


def curves(env, config, steps, runs, episodes):
    """The final states, and each episode's return and length as `[runs, episodes]`."""
    run = jaxrl.make_train(env, config, steps, log_episodes=episodes)
    states, metrics = jax.device_get(jax.jit(jax.vmap(run))(keys(runs)))
    assert np.isfinite(metrics["episode_returns"]).all()
    return states, metrics["episode_returns"], metrics["episode_lengths"]


@pytest.mark.long
def test_double_q_learning_escapes_maximization_bias():
    def share_left(double):
        config = q_learning.Config(learning_rate=0.1, gamma=1, double=double, **EPSILON)
        return (curves("MaximizationBias-textbook", config, 600, 100, 300)[2] == 2).mean(0)

    single, double = share_left(False), share_left(True)
    assert single.max() > 0.88 and 0.08 < single[-50:].mean() < 0.2
    assert double.max() < 0.7 and 0.04 < double[-50:].mean() < 0.1


def test_sarsa_walks_the_cliff_more_safely_than_q_learning():
    def late_return(algorithm):
        config = algorithm.Config(learning_rate=0.5, gamma=1, **EPSILON)
        states, returns, _ = curves("CliffWalking-textbook", config, 12_000, 10, 300)
        return returns[:, -100:].mean(), states.estimates[0].params[:, 36].max(1)

    (safe, _), (bold, start_values) = late_return(sarsa), late_return(q_learning)
    assert -35 < safe < -18 and -62 < bold < -40
    assert_close(start_values, np.full(10, -13), 1e-3)


def test_planning_solves_the_dyna_maze_in_a_few_episodes():
    config = dyna_q.Config(planning_steps=50, learning_rate=0.1, gamma=0.95, **EPSILON)
    lengths = curves("DynaMaze-textbook", config, 4_000, 4, 10)[2]
    assert lengths[:, 0].mean() > 100 and lengths.min() >= 14 and lengths[:, 3:].mean() < 22


def test_reinforce_finds_the_stochastic_policy_of_the_short_corridor():
    env = jaxrl.make_env("ShortCorridor-textbook", {"max_steps_in_episode": 100})
    config = reinforce.Config(network=jaxrl.MLP(()), gamma=1, optimizer="sgd", learning_rate=1e-3)
    state, _ = jax.jit(jaxrl.make_train(env, config, 60_000))(key())
    left, right = np.exp(state.policy.params["params"]["out"]["bias"])
    assert right / (left + right) == pytest.approx(2 - 2**0.5, abs=0.035)
