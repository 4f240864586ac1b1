"""Tiny gymnax environments whose right answers are known, and helpers for any test file."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

only_on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise for CPUs only")

STATES, ACTIONS = 2, 8


@struct.dataclass
class TableState:
    time: jax.Array
    position: jax.Array


@struct.dataclass
class TableParams:
    """Arrays are `[STATES, ACTIONS]`."""

    next_state: np.ndarray
    reward: np.ndarray
    noise: np.ndarray
    terminal: np.ndarray
    second_start: float  # the chance of starting in state 1
    max_steps_in_episode: int


class Table(environment.Environment):
    """A decision process held in its parameters, so that all such probes share one program."""

    @property
    def default_params(self):
        return table()[1]

    def reset_env(self, key, params):
        position = jnp.int32(jax.random.uniform(key) < params.second_start)
        return position, TableState(jnp.int32(0), position)

    def step_env(self, key, state, action, params):
        position, mean, noise, terminal = (
            jnp.asarray(x)[state.position, action]
            for x in (params.next_state, params.reward, params.noise, params.terminal)
        )
        reward = mean + noise * (2 * jax.random.uniform(key) - 1)
        return position, TableState(state.time + 1, position), reward, terminal, {}

    def action_space(self, params):
        return spaces.Discrete(ACTIONS)

    def observation_space(self, params):
        return spaces.Discrete(STATES)


TABLE = Table()


def table(next_state=0, reward=0, noise=0, terminal=False, second_start=0.0, limit=100):
    """An `(env, params)` pair. Each table is anything that broadcasts to `[STATES, ACTIONS]`."""

    def full(x, dtype):
        return np.full((STATES, ACTIONS), x, dtype)

    tables = full(next_state, "i4"), full(reward, "f4"), full(noise, "f4"), full(terminal, bool)
    return TABLE, TableParams(*tables, float(second_start), limit)


def forever(limit=5):
    """Reward 1 at every step, until a time limit cuts the episode."""
    return table(next_state=1, reward=1, limit=limit)


def two_steps(first=0, second=1, noise=0, limit=100):
    """State 0, then state 1, then the end. `noise` is on the second reward."""
    reward = [np.broadcast_to(x, ACTIONS) for x in (first, second)]
    return table(1, reward, [[0], [noise]], [[False], [True]], limit=limit)


def short_or_long(limit=20):
    """Reward 1 a step. A coin decides whether the episode lasts one step or `limit`."""
    return table([[0], [1]], 1, terminal=[[True], [False]], second_start=0.5, limit=limit)


@struct.dataclass
class ClockParams:
    terminate_at: int = 1_000
    reward: float = 1.0
    max_steps_in_episode: int = 1_000


class Clock(environment.Environment):
    """Shows `show(time)`, pays `reward * time` after each step, and reports the action it got."""

    def __init__(self, show=None, space=None, actions=None):
        self.show = show or (lambda time: jnp.float32(time)[None])
        self.space = space or spaces.Box(0, 1_000, (1,))
        self.actions = actions or spaces.Discrete(3)

    @property
    def default_params(self):
        return ClockParams()

    def reset_env(self, key, params):
        return self.show(jnp.int32(0)), environment.EnvState(jnp.int32(0))

    def step_env(self, key, state, action, params):
        time = state.time + 1
        reward, terminated = params.reward * time, time >= params.terminate_at
        return self.show(time), environment.EnvState(time), reward, terminated, {"action": action}

    def action_space(self, params):
        return self.actions

    def observation_space(self, params):
        return self.space


def key(seed=0):
    """A key made without compiling anything."""
    return np.uint32([0, seed])


def keys(count):
    return np.stack([key(seed) for seed in range(count)])


def play(env, params, actions):
    """The first observation, and each step's `obs`, `reward`, two flags and `info`, by name."""

    def episode(key, params, actions):
        def step(state, inputs):
            obs, state, reward, terminated, truncated, info = env.step(
                inputs[0], state, inputs[1], params
            )
            flags = {"terminated": terminated, "truncated": truncated}
            return state, {**info, **flags, "obs": obs, "reward": reward}

        obs, state = env.reset(key, params)
        return obs, jax.lax.scan(step, state, (jax.random.split(key, len(actions)), actions))[1]

    return jax.device_get(jax.jit(episode)(key(), params, np.int32(actions)))


def assert_close(actual, expected, tolerance=1e-5):
    """Pytrees with one structure, the same shapes and nearly the same numbers."""

    def check(a, b):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=tolerance, atol=tolerance)

    jax.tree.map(check, actual, expected)


def assert_same(actual, expected):
    """The same bits on CPU. Accelerators may add in another order."""
    assert_close(actual, expected, 0 if jax.default_backend() == "cpu" else 1e-3)


def copies_in_loops(hlo, size):
    """The copies that the loops of a compiled program make of arrays with an axis of `size`."""
    computations = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", hlo, re.M | re.S))
    pending, reached = re.findall(r"body=(%[\w.\-]+)", hlo), set()
    while pending:
        name = pending.pop()
        if name in computations and name not in reached:
            reached.add(name)
            pending += re.findall(r"%[\w.\-]+", computations[name])
    text = "".join(computations[name] for name in reached)
    array = rf"= \w+\[(?:\d+,)*{size}(?:,\d+)*\]\S* "
    assert re.search(array, text), "no loop holds such an array"
    return re.findall(array + r"(?:copy|transpose)\(.*", text)
