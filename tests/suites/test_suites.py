"""Each suite beside its own loop, and a few steps of training on it.

These need every suite's extra. Run them alone: pytest tests/suites
"""

import re
import shlex
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from probes import assert_close, assert_same, key

import jaxrl
from jaxrl import MLP, InputError
from jaxrl.cli.main import main
from jaxrl.envs import video
from jaxrl.envs.adapt import make_task

pytestmark = pytest.mark.filterwarnings("ignore")


def compare(task, choose, own_step, steps, own_obs):
    """Play two environments beside the suite's own step, which must see both kinds of end.

    `own_step(key, state, action, time)` gives `(state, obs, reward, terminated, truncated)`.
    A fresh episode must show what `own_obs(state)` does.
    """

    def step(envs, key):
        (state, time), action = envs.state, choose(envs)
        keys = task._keys(jax.random.split(key)[0], 2)
        own = jax.vmap(own_step)(keys, state, task.applied(action), time + 1)
        after, transition, episodes = task.step(key, envs, action)
        kept = jax.vmap(own_obs)(after.state[0])
        return after, (transition, own[1:], after.obs, kept, episodes.lengths, after.state[1])

    keys = jax.random.split(jax.random.key(1), steps)
    ours, own, obs, kept, lengths, time = jax.device_get(
        jax.jit(lambda: jax.lax.scan(step, task.reset(key(), 2), keys)[1])()
    )
    assert_close((ours.next_obs, ours.reward, ours.terminated), own[:3], 1e-4)
    assert_close(ours.truncated & ~ours.terminated, own[3] & ~own[2])
    assert_close(obs, kept, 1e-4)
    assert (time == np.where(ours.done, 0, lengths)).all()
    going_on = jax.tree.map(lambda x: x[~ours.done], (obs, ours.next_obs))
    assert_same(*going_on)
    return ours


def sees_both_ends(steps):
    return steps.terminated.any() and (steps.truncated & ~steps.terminated).any()


def trains(task, tmp_path, monkeypatch, draws=True, **options):
    config = jaxrl.a2c.Config(network=MLP((8,)), num_envs=2, rollout_length=8, normalize_obs=True)
    result = jaxrl.train(task, config, 256, eval_episodes=0, out=tmp_path / "run", **options)
    assert not result.runs["diverged"].any() and result.curves["episodes"].max() > 2
    assert_same(jaxrl.load(tmp_path / "run").state(), result.state())
    if draws:
        monkeypatch.setattr(video, "MAX_FRAMES", 2)
        result.save_gif(tmp_path / "episode.gif")
        assert np.ptp(Image.open(tmp_path / "episode.gif").convert("L")) > 50
    return result


def test_brax(tmp_path, monkeypatch):
    from brax import envs

    task, env = (
        jaxrl.make_env("brax/inverted_pendulum", episode_length=8),
        envs.get_environment("inverted_pendulum"),
    )

    def own_step(key, state, action, time):
        state = env.step(state, action)
        return state, state.obs, state.reward, state.done > 0, time == 8

    steps = compare(task, lambda _: np.float32([[0], [1]]), own_step, 20, lambda state: state.obs)
    assert sees_both_ends(steps)
    assert len(np.unique(steps.obs[1:][steps.done[:-1]], axis=0)) == steps.done[:-1].sum()
    assert (
        make_task(envs.create("fast", episode_length=10, action_repeat=2, batch_size=3)).time_limit
        == 5
    )
    trains(task, tmp_path, monkeypatch, draws=False)


def test_an_action_that_repeats_sums_its_rewards_as_in_brax():
    from brax import envs

    env = envs.create("fast", episode_length=10, action_repeat=3, auto_reset=False)
    task, action = make_task(env), np.ones((1, 1), np.float32)
    step = jax.jit(lambda: task.step(key(), task.reset(key(), 1), action)[1])()
    own = jax.jit(lambda: env.step(env.reset(key()), action[0]))()
    assert_close((step.reward[0], step.next_obs[0]), (own.reward, own.obs))


def test_playground(tmp_path, monkeypatch):
    from mujoco_playground import registry, wrapper

    class Railed(wrapper.Wrapper):
        """The tasks that need no download never terminate, and hide nothing."""

        def reset(self, key):
            return self.shown(self.env.reset(key))

        def step(self, state, action):
            state = self.shown(self.env.step(state, action))
            return state.replace(done=jnp.float32(state.data.qvel[0] > 0.4))

        def shown(self, state):
            return state.replace(obs={"state": state.obs, "privileged_state": state.data.qvel})

    changes = {"impl": "jax", "episode_length": 8}
    env = Railed(registry.load("CartpoleBalance", config_overrides=changes))

    def own_step(key, state, action, time):
        state = env.step(state, action)
        return state, state.obs, state.reward, state.done > 0, time == 8

    task = make_task(env)
    assert task.spec.privileged == ("privileged_state",)
    assert sees_both_ends(
        compare(task, lambda _: np.float32([[0], [1]]), own_step, 12, lambda x: x.obs)
    )
    named = jaxrl.make_env("playground/CartpoleBalance", episode_length=8)
    curves = trains(named, tmp_path, monkeypatch, draws=False, log_info="reward/upright").curves
    assert 0.9 < curves["reward/upright"].mean() <= 1


def test_craftax(tmp_path, monkeypatch):
    task = jaxrl.make_env("craftax/Classic-Symbolic", {"max_timesteps": 6})
    env, begin = task.game.env, type(task).begin

    def one_is_dying(self, key, count, clock):
        obs, (state, time) = begin(self, key, count, clock)
        return obs, (state.replace(player_health=jnp.int32([9, -1])), time)

    def own_step(key, state, action, time):
        obs, state, reward, done, _ = env.step_env(key, state, action, task.params)
        return state, obs, reward, done & (state.player_health <= 0), done

    with monkeypatch.context() as patch:
        patch.setattr(type(task), "begin", one_is_dying)
        assert sees_both_ends(compare(task, lambda _: np.int32([1, 5]), own_step, 8, env.get_obs))
    result = trains(task, tmp_path, monkeypatch, draws=False, log_info="Achievements/*")
    assert result.curves.filter(like="Achievements/").shape[1] == 22


def test_jumanji(tmp_path, monkeypatch):
    import jumanji

    task, env = (
        jaxrl.make_env("jumanji/Snake", time_limit=4),
        jumanji.make("Snake-v1", time_limit=4),
    )

    def own_step(key, before, action, time):
        state, now = env.step(before, action)
        return state, now.observation._asdict(), now.reward, ~before.action_mask[action], now.last()

    def choose(envs):  # the first stays on the board, and the second heads off it
        return jnp.int32([envs.obs["action_mask"][0].argmax(), 0])

    assert sees_both_ends(
        compare(task, choose, own_step, 60, lambda x: env._state_to_observation(x)._asdict())
    )
    trains(task, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("name", "actions"), [("Minesweeper", 100), ("Cleaner", None), ("Game2048", 4)]
)
def test_jumanjis_masks_are_obeyed(name, actions):
    task = jaxrl.make_env(f"jumanji/{name}")
    assert getattr(task.spec.action, "n", None) == actions

    def step(envs, key):
        action = jaxrl.core.masks.uniform(key, task.spec, envs.obs)
        mask, taken = envs.obs["action_mask"][0], task.applied(action)[0]
        legal = (
            mask.reshape(3, 4)[jnp.arange(3), taken].all()
            if name == "Cleaner"
            else mask[*taken.ravel()]
        )
        return task.step(key, envs, action)[0], legal

    keys = jax.random.split(jax.random.key(0), 500)
    assert jax.jit(lambda: jax.lax.scan(step, task.reset(key(), 1), keys)[1])().all()


def test_pgx(tmp_path, monkeypatch):
    import pgx

    task, env = (
        jaxrl.make_env("pgx/minatar-breakout", episode_length=8),
        pgx.make("minatar-breakout"),
    )

    def shown(state):
        return {"observation": state.observation, "action_mask": state.legal_action_mask}

    def own_step(key, state, action, time):
        state = env.step(state, action, key)
        return state, shown(state), state.rewards[0], state.terminated, time == 8

    assert sees_both_ends(compare(task, lambda _: np.int32([0, 1]), own_step, 60, shown))
    trains(task, tmp_path, monkeypatch)


def forward_right_forward(envs):
    """The first goes to the far corner of an empty 5x5 room, and the second turns on the spot."""
    return jnp.where(envs.episode_length == 2, 1, 2) * np.int32([1, 0])


def test_navix_and_an_exact_resume(tmp_path, monkeypatch):
    import navix

    task, env = (
        jaxrl.make_env("navix/Empty-5x5", max_steps=7),
        navix.make("Navix-Empty-5x5-v0", max_steps=7),
    )

    def own_step(key, state, action, time):
        now = env.step(state, action)
        return now, now.observation, now.reward, now.step_type == 2, now.step_type == 1

    assert sees_both_ends(
        compare(task, forward_right_forward, own_step, 16, lambda x: x.observation)
    )
    config = trains(task, tmp_path, monkeypatch).config()
    longer = jaxrl.train(task, config, 512, eval_episodes=0)
    assert_same(jaxrl.resume(tmp_path / "run", 512).state(), longer.state())


def test_xminigrid(tmp_path, monkeypatch):
    import xminigrid

    env, params = pair = xminigrid.make("MiniGrid-Empty-5x5", max_steps=7)

    def own_step(key, state, action, time):
        now = env.step(params, state, action)
        return now, now.observation, now.reward, now.reward > 0, time == 7

    def choose(envs):  # here 0 is forward, and 1 and 2 turn
        return 2 - forward_right_forward(envs)

    assert sees_both_ends(compare(make_task(pair), choose, own_step, 16, lambda x: x.observation))
    trains(jaxrl.make_env("xminigrid/MiniGrid-Empty-5x5", max_steps=7), tmp_path, monkeypatch)


@pytest.mark.parametrize(("frames", "end"), [(108_000, "terminated"), (1_200, "truncated")])
def test_atari_equals_ale_and_reports_whole_unclipped_games(frames, end):
    from ale_py.vector_env import AtariVectorEnv

    task = jaxrl.make_env("ale/SpaceInvaders", max_num_frames_per_episode=frames)
    actions = np.random.default_rng(0).integers(6, size=(1_000, 1), dtype=np.int32)

    def step(envs, action):
        envs, *rest = task.step(key(), envs, action)
        return envs, rest

    with task.session():
        steps, episodes = jax.device_get(
            jax.jit(lambda: jax.lax.scan(step, task.reset(key(), 1), actions)[1])()
        )
    protocol = {"repeat_action_probability": 0.25, "noop_max": 0, "use_fire_reset": False}
    env = AtariVectorEnv(
        "space_invaders", 1, reward_clipping=False, max_num_frames_per_episode=frames, **protocol
    )
    env.reset(seed=int(jax.random.randint(key(), (1,), 0, 2**30)[0]))
    score, last = 0, steps.done.argmax()
    for time in range(last + 1):
        obs, reward, terminated, truncated, info = env.step(actions[time])
        own = obs, np.sign(reward), terminated, truncated
        assert_same(
            tuple(
                x[time] for x in (steps.next_obs, steps.reward, steps.terminated, steps.truncated)
            ),
            own,
        )
        score += reward[0]
    assert getattr(steps, end)[last] and (info["lives"][0] == 0) == (end == "terminated")
    assert episodes.returns[last] == score > steps.reward[: last + 1].sum()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ale/Pong", {"max_num_frames_per_episode": 100}),
        ("gymnasium/LunarLander-v3", {"max_episode_steps": 20}),
        ("gymnasium/Hopper-v5", {}),
    ],
)
def test_outside_jax(name, arguments, tmp_path, monkeypatch):
    trains(jaxrl.make_env(name, **arguments), tmp_path, monkeypatch, "Hopper" not in name, seeds=2)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pgx/tic_tac_toe", "2 players"),
        ("jumanji/LevelBasedForaging", "several agents"),
        ("jumanji/Sokoban", "would download"),
        ("xminigrid/XLand-MiniGrid-R1-9x9", "rule set"),
        ("brax/hoper", "Did you mean 'hopper'"),
    ],
)
def test_what_cannot_work_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        jaxrl.make_env(name)


def test_the_manuals_commands_run():
    page = (Path(__file__).parents[2] / "docs" / "suites.md").read_text("utf-8")
    commands = re.findall(r"^jaxrl (train .*)", page, re.MULTILINE)
    assert commands and not any(main(shlex.split(command)) for command in commands)


def test_robots_are_not_downloaded_unasked(monkeypatch, tmp_path):
    from mujoco_playground._src import mjx_env

    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "absent")
    monkeypatch.setattr(mjx_env, "ensure_menagerie_exists", pytest.fail)
    with pytest.raises(InputError, match="would download"):
        jaxrl.make_env("playground/Go1JoystickFlatTerrain")
