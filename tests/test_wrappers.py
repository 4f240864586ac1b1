"""Wrappers, around a clock whose every frame and reward says when it was made."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from probes import Clock, ClockParams, assert_close, key, play

import jaxrl
from jaxrl import Box, InputError, dqn, wrappers

CLOCK = Clock()
ENDINGS = {
    "terminated": ClockParams(terminate_at=5),
    "truncated": ClockParams(max_steps_in_episode=5),
}


def showing(image):
    """A clock that adds the time to an image."""
    space = spaces.Box(0, 255, image.shape, image.dtype)
    return Clock(lambda time: image + time.astype(image.dtype), space)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_frame_stack_never_mixes_episodes(ending):
    first, steps = play(wrappers.FrameStack(CLOCK, 3), ENDINGS[ending], [0] * 6)
    assert first.tolist() == [0, 0, 0]
    start = [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert steps["obs"].tolist() == [*start, [0, 0, 0], [0, 0, 1]]
    assert steps["final_observation"].tolist() == [*start, [3, 4, 5], [0, 0, 1]]


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_action_repeats_until_its_episode_ends(ending):
    _, steps = play(wrappers.ActionRepeat(CLOCK, 3), ENDINGS[ending], [0] * 3)
    assert steps["reward"].tolist() == [1 + 2 + 3, 4 + 5, 1 + 2 + 3]
    assert steps["obs"][:, 0].tolist() == [3, 0, 3]
    assert steps["final_observation"][:, 0].tolist() == [3, 5, 3]
    for flag in ENDINGS:
        assert steps[flag].tolist() == [False, flag == ending, False]


def test_a_run_learns_from_clipped_rewards_and_reports_true_returns():
    env = wrappers.ActionRepeat(wrappers.ClipReward(CLOCK), 2), ClockParams(4, reward=-0.25)
    config = dqn.Config(
        network=jaxrl.MLP(()), num_envs=1, batch_size=1, buffer_size=4, learning_starts=4
    )
    run = jaxrl.make_train(env, config, steps=100)
    carry, metrics = jax.jit(lambda k: run.advance(run.init(k), 1))(key())
    assert carry.memory.data.reward.tolist() == [-2] * 4
    assert (metrics["train_return"], metrics["episode_length"]) == (-0.25 * (1 + 2 + 3 + 4), 2)


def test_sticky_actions_repeat_what_was_really_done_and_reset_with_the_episode():
    asked = np.tile([1, 2, 2], 6_000)
    env = wrappers.StickyActions(CLOCK, 0.25)
    done = play(env, ClockParams(max_steps_in_episode=3), asked)[1]["action"].reshape(-1, 3)
    frequencies = [np.bincount(column, minlength=3) / len(done) for column in done.T]
    expected = [[1 / 4, 3 / 4, 0], [1 / 16, 3 / 16, 3 / 4], [1 / 64, 3 / 64, 15 / 16]]
    np.testing.assert_allclose(frequencies, expected, atol=0.015)


@pytest.mark.parametrize(
    ("wrapper", "image", "expected"),
    [
        (wrappers.GreyScale, 100 * np.eye(3, dtype="f4")[None], [[[29.9], [58.7], [11.4]]]),
        (wrappers.GreyScale, 100 * np.eye(3, dtype="u1")[None], [[[30], [59], [11]]]),
        # Halving weighs the four pixels around each centre 1:3:3:1, as far as they exist.
        (
            partial(wrappers.Resize, height=1, width=2),
            np.uint8([0, 70, 140, 210]).reshape(1, 4, 1),
            [[[50], [160]]],
        ),
        (
            partial(wrappers.Crop, top=1, left=2, height=2, width=1),
            np.arange(12, dtype="u1").reshape(3, 4, 1),
            [[[6]], [[10]]],
        ),
    ],
)
def test_image_wrappers(wrapper, image, expected):
    first, steps = play(wrapper(showing(image)), ClockParams(terminate_at=1), [0])
    expected = np.array(expected)
    assert first.dtype == image.dtype
    assert_close((first, steps["obs"][0]), (expected, expected))
    assert_close(steps["final_observation"][0], expected + 1)


def test_dqn_2013():
    image = np.zeros((210, 160, 3), "u1")
    image[105:, :, 1] = 200  # the lower half is green, and starts at row 55 - 18 of the result
    env = showing(image)
    for wrap in wrappers.dqn_2013():
        env = wrap(env)
    assert jaxrl.env_spec((env, None)).obs == Box(0, 255, (84, 84, 4), np.uint8, frames=4)
    _, steps = play(env, ClockParams(), [0, 0])
    assert (steps["obs"][1, :36] == [0, 0, 4, 8]).all()
    assert (steps["obs"][1, 38:] == [117, 117, 121, 125]).all()
    assert steps["reward"].tolist() == [1, 1]
    assert steps["original_reward"].tolist() == [1 + 2 + 3 + 4, 5 + 6 + 7 + 8]


def test_observations_stay_bits_only_where_a_wrapper_keeps_their_values():
    class Dim(wrappers.ImageWrapper):
        keeps_obs_values = True  # as a subclass of another wrapper would inherit

        def convert(self, image):
            return image / 2

    def obs(*wrap):
        return jaxrl.env_spec(jaxrl.make_env("Breakout-MinAtar", wrappers=wrap)).obs

    assert obs(wrappers.FrameStack, wrappers.ClipReward) == Box(0, 1, (10, 10, 16), bool, frames=4)
    assert obs(partial(wrappers.Resize, height=5, width=5)) == Box(0, 1, (5, 5, 4), np.float32)
    assert obs(Dim).dtype == np.float32


@pytest.mark.parametrize(("game", "limit"), [("Breakout", 2**31 - 1), ("Freeway", 2_500)])
def test_published_protocol(game, limit):
    env, params = jaxrl.make_env(f"{game}-MinAtar", published_protocol=True)
    assert (type(env), env.probability) == (wrappers.StickyActions, 0.1)
    assert env.action_space(params).n == 6
    assert params.max_steps_in_episode == limit


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wrappers.FrameStack(CLOCK, 0), "frames must be at least 1"),
        (lambda: wrappers.ActionRepeat(CLOCK, 0), "repeats must be at least 1"),
        (lambda: wrappers.StickyActions(CLOCK, 2), "probability must be between"),
        (lambda: wrappers.GreyScale(CLOCK), r"needs \[height, width, channels\]"),
        (lambda: wrappers.GreyScale(showing(np.zeros((2, 2, 4), "u1"))), "3 colour channels"),
        (lambda: wrappers.Crop(showing(np.zeros((9, 9, 1), "u1"))), "outside"),
        (lambda: wrappers.FrameStack(Clock(jnp.int32, spaces.Discrete(9))), "array observations"),
    ],
)
def test_bad_wrappers_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        jaxrl.env_spec((build(), None))
