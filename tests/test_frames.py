"""Replay that shares frames, against a plain Python list."""

import dataclasses
import functools

import gymnasium
import jax
import numpy as np
import probes
import pytest
from experiments import assert_same_result
from probes import assert_close, key
from test_replay import window

import jaxrl
from jaxrl import Box, Discrete, InputError, Spec, Transition, dqn, replay
from jaxrl.bench.workloads import WORKLOADS
from jaxrl.replay import frames

ENVS, ROWS = 2, 40
SPACES = {
    "bytes": Box(0, 255, (2, 3, 8), np.uint8, frames=4),
    "leading": Box(0, 255, (3, 2, 5), np.uint8, channels_first=True, frames=3),
    "bits": Box(0, 1, (7, 3, 2), bool, frames=2),  # a frame does not fill whole bytes
    "floats": Box(-np.inf, np.inf, (5,)),
}
add = jax.jit(replay.add)
take = jax.jit(replay.take, static_argnums=2)


@pytest.fixture
def small_frames(monkeypatch):
    monkeypatch.setattr(frames, "LARGE", 5)


def played(rng, space, ending, padding):
    """One environment's observations. Few frames differ, so that equal ones meet by chance."""
    axis = 0 if space.channels_first else -1
    shape = np.split(np.zeros(space.shape), space.frames, axis)[0].shape
    values = [0.0, -0.0, np.nan, 1.0] if space.dtype.kind == "f" else [0, 1, 200]
    pictures = rng.choice(values, (3, *shape)).astype(space.dtype)

    def frame():
        return pictures[rng.integers(3)]

    while True:
        first = frame()
        pad = {"copies": lambda x=first: x, "zeros": lambda x=first: np.zeros_like(x), "any": frame}
        stack = [*(pad[padding]() for _ in range(space.frames - 1)), first]
        while True:
            obs, flags = np.concatenate(stack, axis), next(ending)
            jumps = padding == "any" and rng.random() < 0.2  # which breaks the declaration
            stack = [frame() for _ in stack] if jumps else [*stack[1:], frame()]
            yield obs, np.concatenate(stack, axis), flags
            if flags:
                break


def history(seed, spaces, chance, padding, length=3 * ROWS):
    rng = np.random.default_rng(seed)
    ends = rng.integers(1, 4, (ENVS, length)) * (rng.random((ENVS, length)) < chance)
    players = {
        name: [played(rng, space, iter(own), padding) for own in ends]
        for name, space in spaces.items()
    }
    for time, flags in enumerate(ends.T):
        seen = {name: [next(one) for one in each] for name, each in players.items()}
        obs, after = ({k: np.stack([x[i] for x in v]) for k, v in seen.items()} for i in (0, 1))
        name = np.int32(time * ENVS + np.arange(ENVS))
        obs["small"], after["small"] = name % 7, name % 5
        yield Transition(obs, name % 3, np.float32(name), after, flags & 1 > 0, flags & 2 > 0)


def empty(spaces, **options):
    spec = Spec({**spaces, "small": Discrete(7)}, Discrete(3))
    return jax.jit(lambda: replay.init(spec, ENVS * ROWS, ENVS, share_frames=True, **options))()


def assert_same_bits(batch, expected):
    def check(x, y):
        assert np.asarray(x).tobytes() == np.asarray(y, x.dtype).tobytes()

    jax.tree.map(check, batch, expected)


@pytest.mark.usefixtures("small_frames")
@pytest.mark.parametrize("padding", ["copies", "zeros", "any"])
@pytest.mark.parametrize("chance", [0, 0.02, 0.3, 1])
@pytest.mark.parametrize("names", [["bytes"], list(SPACES)])
def test_every_held_window_is_what_was_added(names, chance, padding):
    spaces = {name: SPACES[name] for name in names}
    ring, steps = empty(spaces, prioritized=True), []
    assert len(ring.stores) == len(names)
    for step in history(len(names), spaces, chance, padding):
        steps.append(step)
        ring = add(ring, step)
        first = len(steps) - int(ring.filled)
        held = np.arange(first * ENVS, len(steps) * ENVS)
        assert len(steps) - first >= min(len(steps), ROWS // 8)
        assert set(np.flatnonzero(ring.priorities[-1])) == set(held % (ENVS * ROWS))

        some = np.resize(held, 2 * ENVS + 1)  # the oldest, which are the ones at risk
        some = np.r_[some, held[-1], held[len(held) // 2]]
        expected = [window(steps, *divmod(i, ENVS), 3, 0.5) for i in some]
        batch = take(ring, some % (ENVS * ROWS), 3, 0.5)
        assert_same_bits(batch, jax.tree.map(lambda *x: np.stack(x), *expected))
    if chance == 0 and padding != "any":
        assert ring.filled == ROWS
    if chance == 1:
        assert ring.filled < ROWS


@pytest.mark.usefixtures("small_frames")
def test_samples_and_sequences_come_only_from_held_rows():
    spaces = {"bytes": SPACES["bytes"]}
    ring, steps = empty(spaces, prioritized=True), [*history(0, spaces, 0.7, "zeros", 2 * ROWS + 7)]
    everything = jax.tree.map(lambda *x: np.concatenate(x), *steps)
    ring = replay.extend(ring, jax.tree.map(lambda *x: np.stack(x), *steps))
    held = set(range(len(steps) * ENVS - int(ring.size), len(steps) * ENVS))
    assert len(held) < ENVS * ROWS * 0.8

    positions = np.arange(ENVS * ROWS)  # with those that have gone
    ring = jax.jit(replay.set_priorities)(ring, positions, 1.0 + positions % 3, 1.0)
    draws = [
        lambda ring: replay.sample(key(), ring, 2_000),
        lambda ring: replay.sample_by_priority(key(), ring, 2_000, 1.0)[0].replace(weight=None),
        lambda ring: replay.sample_sequences(key(), ring, 2_000, 5),
    ]
    for draw in draws:
        batch = jax.jit(draw)(ring)
        names = np.int32(batch.reward)
        assert set(names.ravel()) == held
        assert_same_bits(batch, jax.tree.map(lambda x, names=names: x[names], everything))
    assert (np.diff(names, axis=0) == ENVS).all()


def test_a_ring_of_your_own_keeps_unrelated_images():
    obs = np.random.default_rng(0).integers(256, size=(2, 64, 1, 32, 32, 4), dtype="u1")
    no = np.zeros((64, 1), bool)
    ring = replay.init(Spec(Box(0, 255, (32, 32, 4), np.uint8, frames=4), Discrete(2)), 64)
    ring = replay.extend(ring, Transition(obs[0], np.int32(no), 1.0 * no, obs[1], ~no, no))
    assert ring.size == 64
    assert (replay.take(ring, np.arange(64)).next_obs == obs[1, :, 0]).all()


def test_four_stacked_frames_take_under_8_000_bytes_a_transition():
    work = WORKLOADS["atari"]
    run = jaxrl.make_train(work.env, work.config.replace(buffer_size=10**6), 10**6)
    memory = jax.eval_shape(run.init, key()).memory
    assert 84 * 84 < sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(memory)) / 1e6 < 8_000


def test_stacks_are_declared_unless_a_later_wrapper_changes_them():
    stack, crop = jaxrl.wrappers.FrameStack, functools.partial(jaxrl.wrappers.Hide, parts=[0])
    for wrappers, count in (
        ([stack], 4),
        ([stack, jaxrl.wrappers.ClipReward], 4),
        ([stack, crop], 1),
    ):
        assert (
            jaxrl.env_spec(jaxrl.make_env("Breakout-MinAtar", wrappers=wrappers)).obs.frames
            == count
        )

    def screens():
        space = gymnasium.spaces.Box(0, 255, (40, 40), np.uint8)
        env = gymnasium.make("CartPole-v1")
        env = gymnasium.wrappers.TransformObservation(env, lambda _: space.low, space)
        return gymnasium.wrappers.FrameStackObservation(env, 3)

    assert jaxrl.env_spec(screens).obs.frames == 3
    with pytest.raises(InputError, match="are not 3 frames"):
        dataclasses.replace(SPACES["bytes"], frames=3)


@pytest.mark.usefixtures("small_frames")
@pytest.mark.long
def test_runs_under_vmap_learn_the_same_with_shared_frames_and_copy_none():
    env = jaxrl.make_env(
        "CartPole-v1", wrappers=[functools.partial(jaxrl.wrappers.FrameStack, frames=2)]
    )
    config = dqn.Config(buffer_size=1_000, learning_starts=64, n_step=2, prioritized=True)

    def trained(share):
        run = jaxrl.make_train(env, config.replace(share_frames=share), 600)
        keys = jax.random.split(key(), 2)
        program = jax.jit(jax.vmap(run)).lower(keys).compile()
        return program(keys)[0].params, program.as_text()

    (shared, text), (whole, _) = trained(True), trained(False)
    assert_close(shared, whole)
    slots = frames.slot_count(jaxrl.env_spec(env).obs, 125, 8)
    assert f",{slots}," in text
    assert jax.default_backend() != "cpu" or probes.copies_in_loops(text, slots) == []


@pytest.mark.long
def test_a_run_with_shared_frames_resumes_as_if_unbroken(tmp_path):
    config = dqn.Config(
        network=jaxrl.ConvNet((2,), 8, (4,), 8), num_envs=2, batch_size=4, buffer_size=200
    ).replace(learning_starts=20, n_step=2)
    env, options = WORKLOADS["atari"].env, {"eval_episodes": 0, "log_every": 100, "progress": False}
    assert frames.slot_count(jaxrl.env_spec(env).obs, 100, 2) is not None
    jaxrl.train(env, config, 300, out=tmp_path / "run", **options)  # the ring has wrapped
    resumed = jaxrl.resume(tmp_path / "run", 600, env=env, progress=False)
    assert_same_result(resumed, jaxrl.train(env, config, 600, **options))
