"""The replay ring, against a plain Python list."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import assert_close, key

import jaxrl
from jaxrl import Box, Discrete, InputError, Spec, Transition, replay

SPEC = Spec(Box(-np.inf, np.inf, (1,)), Discrete(5))
ENVS, ROWS = 2, 4

add, extend = jax.jit(replay.add), jax.jit(replay.extend)
sample = jax.jit(replay.sample, static_argnums=(2, 3))


def empty(spec, capacity, num_envs, extras=None):
    return jax.jit(lambda: replay.init(spec, capacity, num_envs, extras))()


@pytest.fixture(scope="module")
def ring():
    return empty(SPEC, ENVS * ROWS - 1, ENVS, np.zeros(ENVS, "i4"))  # the capacity rounds up


def step_at(time, flags=(0, 0)):
    """Every field names its transition, and none is 0 as an unwritten row is."""
    name, flags = np.int32(1 + time * ENVS + np.arange(ENVS)), np.array(flags)
    obs = np.float32(name)[:, None]
    ends = flags & 1 > 0, flags & 2 > 0
    return Transition(obs, name % 5, np.float32(name**2), obs + 0.5, *ends, extras=-name)


def window(history, time, env, n_step, gamma):
    reward = 0
    for k, step in enumerate(history[time : time + n_step]):
        last = jax.tree.map(lambda x: x[env], step)
        reward += gamma**k * last.reward
        if last.terminated or last.truncated:
            break
    first = jax.tree.map(lambda x: x[env], history[time])
    return first.replace(
        reward=reward,
        next_obs=last.next_obs,
        terminated=last.terminated,
        truncated=last.truncated,
        steps=k + 1 if n_step > 1 else None,
    )


FLAGS = st.sampled_from([0, 0, 0, 0, 1, 2, 3])  # bit 0 terminates and bit 1 truncates


@pytest.mark.parametrize("n_step", [1, 3, ROWS + 1])
@settings(max_examples=40)
@given(flags=st.lists(st.tuples(FLAGS, FLAGS), min_size=1, max_size=3 * ROWS))
def test_samples_are_exactly_the_newest_whole_windows(ring, n_step, flags):
    history = [step_at(time, pair) for time, pair in enumerate(flags)]
    for step in history:
        ring = add(ring, step)
    batch = jax.device_get(sample(key(len(flags)), ring, 256, n_step, 0.5))

    kept = range(max(0, len(history) - ROWS), len(history))
    names = batch.obs[:, 0].astype(int) - 1
    assert set(names) == set(range(kept.start * ENVS, kept.stop * ENVS))
    windows = [window(history, time, env, n_step, 0.5) for time in kept for env in range(ENVS)]
    assert_close(batch, jax.tree.map(lambda *x: np.stack(x)[names - kept.start * ENVS], *windows))


def test_sampling_is_uniform(ring):
    for time in range(3):
        ring = add(ring, step_at(time))
    names = np.int32(sample(key(), ring, 12_000, 1).obs)[:, 0]
    np.testing.assert_allclose(np.bincount(names), [0] + [2_000] * 6, rtol=0.08)
    assert ring.size == 6


def test_extend_equals_repeated_add(ring):
    history = [step_at(time, (time % 3, 0)) for time in range(ROWS + 2)]
    at_once = extend(ring, jax.tree.map(lambda *x: np.stack(x), *history))
    for step in history:
        ring = add(ring, step)
    assert_close(at_once, ring, 0)


def test_compact_storage_is_lossless():
    spaces = {
        "bits": Box(0, 1, (3, 7), bool),  # 21 bits do not fill whole bytes
        "bytes": Box(0, 255, (16, 16), np.uint8),
        "fraction": Box(0, 1, (2,)),  # bounds of 0 and 1 do not make it binary
        "index": Discrete(2**30),
    }
    rng = np.random.default_rng(0)

    def observe():
        return {
            "bits": rng.random((6, 3, 7)) < 0.5,
            "bytes": rng.integers(256, size=(6, 16, 16), dtype="u1"),
            "fraction": rng.random((6, 2), "f4"),
            "index": rng.integers(2**30, size=6, dtype="i4"),
        }

    no = np.zeros(6, bool)
    step = Transition(observe(), np.arange(6, dtype="i4"), np.ones(6, "f4"), observe(), no, no)
    ring = add(empty(Spec(spaces, Discrete(6)), 6, 6), step)
    sizes = {name: x.nbytes // 6 for name, x in ring.data.obs.items()}
    assert sizes == {"bits": 3, "bytes": 256, "fraction": 8, "index": 4}
    batch = jax.device_get(sample(key(), ring, 64, 1))
    jax.tree.map(
        lambda x, given: np.testing.assert_array_equal(x, given[batch.action], strict=True),
        batch,
        step,
    )


@pytest.mark.parametrize(
    ("stored", "given"),
    [("?", "f4"), ("?", "u1"), ("u1", "f4"), ("u1", "i4"), ("i4", "f4"), ("f2", "f4")],
)
def test_lossy_storage_is_refused(stored, given):
    ring = jax.eval_shape(lambda: replay.init(Spec(Box(0, 1, (1,), stored), Discrete(5)), 4, ENVS))
    obs = np.ones((ENVS, 1), given)
    with pytest.raises(InputError, match="could lose information"):
        jax.eval_shape(replay.add, ring, step_at(0).replace(obs=obs, next_obs=obs, extras=None))


def test_breakout_takes_at_most_128_bytes_a_transition():
    run = jaxrl.make_train("Breakout-MinAtar", "dqn")
    memory = jax.eval_shape(run.init, key()).memory
    stored = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(memory))
    assert 100 <= stored / run.setup.config.buffer_size <= 128  # two frames are 100 bytes


def test_misuse_is_refused(ring):
    step = step_at(0)
    with pytest.raises(InputError, match="empty"):
        replay.sample(key(), ring, 4)
    with pytest.raises(InputError, match="needs gamma"):
        sample(key(), add(ring, step), 4, 2)
    with pytest.raises(InputError, match="takes 2 transitions at a time, not 1"):
        add(ring, jax.tree.map(lambda x: x[:1], step))
    with pytest.raises(InputError, match=r"leave out steps.*weight"):
        add(ring, step.replace(weight=np.ones(ENVS)))
    with pytest.raises(InputError, match="extras must match"):
        add(ring, step.replace(extras=None))
