"""Environments outside JAX, in the ordinary loops."""

import functools
import os
import threading

import gymnasium
import jax
import numpy as np
import psutil
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from outside_probes import BrokenError, Camera, Corridor, Counter
from probes import assert_close, assert_same, key

import jaxrl
from jaxrl import MLP, InputError, dqn, q_learning
from jaxrl.cli.main import main
from jaxrl.core import waiting
from jaxrl.core.spaces import encode
from jaxrl.envs import adapters
from jaxrl.envs.adapt import make_task
from jaxrl.envs.identity import identity
from jaxrl.runtime import execute, placement
from jaxrl.storage import arrays

QUIET = {"progress": False, "eval_episodes": 3}


@pytest.fixture(autouse=True)
def two_cores_and_no_worker_left(monkeypatch):
    monkeypatch.setattr(placement, "cores", lambda: 2)
    monkeypatch.setattr(execute, "SPLIT_STEPS", 0)
    before = psutil.Process().children()
    yield
    assert {*psutil.Process().children()} <= {*before}


def test_a_trajectory_equals_gymnasiums_own():
    task = jaxrl.make_env("gymnasium/CartPole-v1", max_episode_steps=15)
    actions = np.stack([np.arange(40) % 2, np.zeros(40, int)] * 4, 1)  # to last, and to fall
    with task.session(runs=1, cores=2):  # half of them in a worker
        steps = jax.device_get(
            jax.jit(
                lambda: jax.lax.scan(
                    lambda envs, x: task.step(key(), envs, x)[:2], task.reset(key(), 8), actions
                )
            )()[1]
        )
    for column, seed in enumerate(jax.random.randint(key(), (8,), 0, 2**30).tolist()):
        env = gymnasium.make("CartPole-v1", max_episode_steps=15)
        obs, _ = env.reset(seed=seed)
        for time, action in enumerate(actions[:, column]):
            own = obs, *env.step(action)[:4]
            ours = steps.obs, steps.next_obs, steps.reward, steps.terminated, steps.truncated
            assert_close(tuple(x[time, column] for x in ours), own, 0)
            obs = env.reset()[0] if own[3] or own[4] else own[1]
    assert steps.terminated.any() and (steps.truncated & ~steps.terminated).any()


def vector(mode, count=4):
    return SyncVectorEnv([Corridor] * count, autoreset_mode=mode)


@pytest.mark.parametrize(
    "env",
    [
        Corridor,
        lambda count: vector(AutoresetMode.NEXT_STEP, count),
        lambda: vector(AutoresetMode.SAME_STEP),
        vector(AutoresetMode.DISABLED),
    ],
    ids=["single", "next step", "same step", "disabled"],
)
def test_known_q_values_under_each_auto_reset_mode(env):
    config = q_learning.Config(num_envs=4, gamma=0.5, learning_rate=0.5, epsilon_end=1)
    result = jaxrl.train(env, config, 2_000, log_info="took/*", eval_every=1_000, **QUIET)
    q = q_learning.q_values(result.state(), np.arange(3), config)
    assert_close(q, np.array([[1 + 3 / 2, 1.5], [1 + 4 / 2, 1.5], [4, 1.5]]))
    assert_close(*result.curves[["took/steps", "episode_length"]].to_numpy().T)
    assert 2 <= result.evaluate(episodes=5)["eval_return"] <= 4


@pytest.mark.long
def test_a_seed_repeats_its_run_however_it_is_placed():
    config = jaxrl.ppo.Config(network=MLP((8,)), rollout_length=16)
    train = functools.partial(jaxrl.train, "gymnasium/Pendulum-v1", config, 512, **QUIET)
    alone, swept = train([5]), train([4, 5], sweep={"gamma": [0.5, 0.99]})
    assert_same(swept.state(3), alone.state())
    assert swept.scores()[3] == alone.scores()[0] != swept.scores()[2]


REPLAY = dqn.Config(
    network=MLP(()),
    num_envs=2,
    replay_ratio=0.25,
    learning_starts=10,
    n_step=3,
    buffer_size=64,
    prioritized=True,
)


def stored_steps(folder):
    """Each run's ring in its last checkpoint, as `[rows, envs, columns]`, oldest first."""
    saved = arrays.restore(max(folder.glob("waves/*/*/loop.npz")))
    for table, cursor in zip(
        *(saved[f"carry.memory.{x}"] for x in ("table.float32", "cursor")), strict=True
    ):
        yield np.roll(table.reshape(32, 2, -1), -cursor, 0)


def test_an_error_arrives_as_itself_after_a_checkpoint_that_resumes(tmp_path):
    env, out = functools.partial(Counter, str(tmp_path)), tmp_path / "run"
    (fault := tmp_path / "breaks at 301").touch()
    with pytest.raises(BrokenError, match="the arm fell off"):
        jaxrl.train(env, REPLAY, 1_000, seeds=2, out=out, **QUIET)
    assert not [*tmp_path.glob("open *")]
    assert len({*tmp_path.glob("process *")} - {tmp_path / f"process {os.getpid()}"}) == 2
    stopped = jaxrl.load(out).runs
    assert (stopped["steps"] == 10 + 4 * stopped["updates"]).all() and 10 <= stopped["steps"][
        0
    ] <= 600

    fault.unlink()
    with pytest.warns(match="fresh episodes"):
        result = jaxrl.resume(out, env=env, progress=False)
    assert result.runs[["steps", "updates"]].to_numpy().tolist() == [[1_002, 248]] * 2
    assert (result.curves["train_return"].dropna() == 7).all()
    assert not [*tmp_path.glob("open *")]


def test_no_stored_episode_is_joined_to_a_fresh_one_or_holds_a_failed_step(tmp_path):
    env, out = functools.partial(Counter, str(tmp_path)), tmp_path / "run"
    jaxrl.train(env, REPLAY, 90, out=out, **QUIET)  # three steps into an episode
    (fault := tmp_path / "breaks at 2").touch()
    with pytest.warns(), pytest.raises(BrokenError):
        jaxrl.resume(out, 110, env=env, progress=False)
    fault.unlink()
    with pytest.warns():
        jaxrl.resume(out, env=env, progress=False)
    (rows,) = stored_steps(out)
    obs, _, reward, next_obs, _, truncated = rows[:, 0].T
    assert (reward == 1).all() and (next_obs == obs + 1).all()
    assert (obs[1:] == np.where(truncated, 0, next_obs)[:-1]).all()
    assert set(next_obs[truncated == 1]) == {3, 7}


def test_a_worker_that_dies_is_reported(tmp_path):
    (tmp_path / "dies at 3").touch()
    with pytest.raises(RuntimeError, match="status 7"):
        jaxrl.train(functools.partial(Counter, str(tmp_path)), REPLAY, 100, seeds=2, **QUIET)


def test_sarsa_and_reward_statistics_forget_running_episodes():
    spec = jaxrl.env_spec("CartPole-v1")
    sarsa = jaxrl.sarsa.init(key(), jaxrl.env_spec(Corridor), jaxrl.sarsa.Config(n_step=3))
    assert sarsa.cut_episodes().waiting.truncated.tolist() == [[False], [True]]
    shapes = jax.eval_shape(
        lambda: jaxrl.a2c.init(key(), spec, jaxrl.a2c.Config(normalize_rewards=True))
    )
    state = jax.tree.map(lambda x: np.ones(x.shape), shapes)
    assert not state.cut_episodes().normalizer.running_return.any()


def test_whole_episodes_and_make_train_close_what_they_open(tmp_path):
    def env():
        return gymnasium.make(
            gymnasium.envs.registration.EnvSpec(
                "Counter-v0", Counter, max_episode_steps=7, kwargs={"folder": tmp_path}
            )
        )

    config = jaxrl.reinforce.Config(network=MLP(()), batch_episodes=4, num_envs=2)
    _, metrics = jax.jit(jaxrl.make_train(env, config, 56))(key())
    jax.effects_barrier()
    assert (metrics["train_return"] == 7).all() and not [*tmp_path.glob("open *")]


@pytest.mark.long
def test_channels_first_and_actions_with_parts():
    spec, frames = jaxrl.env_spec(Camera), np.arange(4 * 40 * 36).reshape(1, 4, 40, 36) % 251
    assert_close(encode(spec.obs, {"frames": frames})["frames"], frames.transpose(0, 2, 3, 1) / 255)
    config = jaxrl.a2c.Config(num_envs=2, rollout_length=2)
    state = jaxrl.train(Camera, config, 8, eval_episodes=0, progress=False).state()
    assert state.policy.params["params"]["torso"]["Conv_0"]["kernel"].shape == (8 * 8 * 4, 16)


@pytest.mark.long
def test_the_command_line(tmp_path, capsys):
    out, gif = str(tmp_path / "run"), tmp_path / "episode.gif"
    flags = ["--env", "gymnasium/CartPole-v1", "--env-arg", "max_episode_steps=5", "--out", out]
    assert main(["train", "a2c", *flags, "--steps", "256", "--quiet"]) == 0
    assert main(["resume", out, "--steps", "600", "--quiet"]) == 0
    assert "fresh episodes" in capsys.readouterr().err
    assert main(["eval", out, "--gif", str(gif)]) == 0
    assert "eval_return: 5\n" in capsys.readouterr().out and gif.stat().st_size > 1_000
    assert main(["list"]) == main(["list", "gymnasium"]) == 0
    assert {"  gymnasium   installed", "gymnasium/Acrobot-v1"} <= {
        *capsys.readouterr().out.split("\n")
    }


def test_what_cannot_work_is_refused(monkeypatch):
    monkeypatch.setitem(adapters.PACKAGES, "brax", "no_such_package")
    one, lock = Corridor(), threading.Lock()
    for message, env in {
        r'pip install ".\[brax\]"': "brax/hopper",
        "Did you mean 'craftax'": "craftex/x",
        "Did you mean 'CartPole-v1'": "gymnasium/CartPol-v1",
        "resets a step late": lambda n: gymnasium.make_vec("CartPole-v1", n),
        "must make a Gymnasium": lambda: 3,
        "a new environment at each call": lambda: one,
        "num_envs must be 4": vector(AutoresetMode.DISABLED),
        "cannot be sent to a worker": lambda: lock and Corridor(),
    }.items():
        with pytest.raises(InputError, match=message):
            jaxrl.train(env, q_learning.Config(num_envs=8), 16, **QUIET)
    assert make_task(one).is_single


def test_slow_work_says_so_unless_it_is_to_be_quiet(monkeypatch, capsys):
    monkeypatch.setattr(waiting, "PERIOD", 1)
    with waiting.waiting("Loading"), waiting.shown(False), waiting.waiting("Inner"):
        threading.Event().wait(1.3)
    assert capsys.readouterr().err == "Loading: 1 s so far\n"


class Scaled(gymnasium.vector.VectorWrapper):
    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return obs + 1, info


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: gymnasium.wrappers.NormalizeReward(Corridor()), "set normalize_rewards"),
        (lambda: Scaled(vector(AutoresetMode.SAME_STEP)), "Wrap each environment"),
        (lambda count: vector(AutoresetMode.SAME_STEP), "env made 4"),
    ],
)
def test_wrappers_that_would_mislead_are_refused(env, message):
    with pytest.raises(InputError, match=message):
        make_task(env)


def test_a_task_is_told_by_its_arguments_and_its_limit():
    def pendulum(limit, **arguments):
        return gymnasium.wrappers.TimeLimit(gymnasium.make("Pendulum-v1", **arguments), limit)

    tasks = [*map(make_task, (pendulum(50), pendulum(50), pendulum(50, g=3), pendulum(9)))]
    assert [identity(x) == identity(tasks[0]) for x in tasks] == [True, True, False, False]
    assert tasks[-1].time_limit == 9


def test_workers_know_a_scripts_own_ids_and_vmap_works(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", Corridor)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env, config = lambda: gymnasium.make("Mine-v0"), q_learning.Config(num_envs=8)
    state = jaxrl.train(env, config, 64, seeds=[1], **QUIET).state()
    states, _ = jax.jit(jax.vmap(jaxrl.make_train(env, config, 64)))(
        jax.vmap(jaxrl.seed_key)(np.arange(2))
    )
    assert_close(jax.tree.map(lambda x: x[1], states), state)
