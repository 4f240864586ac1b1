"""Cases in which a default once gave a wrong number without a word."""

import functools

import jax
import numpy as np
import probes
import pytest
from probes import Clock, ClockParams, assert_close, key

import jaxrl
from jaxrl import InputError, dqn, ppo, wrappers
from jaxrl.cli.main import main
from jaxrl.core.transition import blank
from jaxrl.envs.adapt import make_task
from jaxrl.envs.identity import identity
from jaxrl.rules import standardized_advantages

LINEAR = jaxrl.MLP(())


def trained(env, config, steps):
    return jax.jit(jaxrl.make_train(env, config, steps))(key())[0]


def test_minibatches_of_one_learn_a_bandit():
    config = ppo.Config(num_envs=1, rollout_length=4, network=LINEAR, learning_rate=0.03)
    state = trained(probes.table(reward=np.arange(8) == 5, terminal=True), config, 1_000)
    assert jax.nn.softmax(ppo.distribution(state, np.int32([0]), config).logits)[0, 5] > 0.9


@pytest.mark.parametrize(
    ("given", "expected"),
    [([-3], [-1]), ([0.1, 0.1000001], [1, 1]), ([0, 0], [0, 0]), ([1, 5], [-1, 1])],
)
def test_standardized_advantages(given, expected):
    assert_close(standardized_advantages(np.float32(given)), np.float32(expected))


@pytest.mark.long
def test_a_critic_of_normalized_rewards_predicts_a_constant_at_any_scale():
    config = ppo.Config(normalize_rewards=True, network=jaxrl.MLP((16,)), learning_rate=0.01)

    def predicted(params):
        state, _ = jaxrl.make_train((probes.TABLE, params), config, 10_000)(key())
        return ppo.value(state, np.int32([0]), config)[0]

    for reward in (0.1, 1e-6, -3e4):
        value = jax.jit(predicted)(probes.table(reward=reward, terminal=True)[1])
        assert value == pytest.approx(reward, rel=0.03)


@pytest.mark.long
def test_c51_fits_its_range_to_the_returns():
    config = dqn.Config(head="c51", network=LINEAR, learning_rate=0.05, gamma=0.9, target_period=9)

    @jax.jit
    def learned(params):
        state, _ = jaxrl.make_train((probes.TABLE, params), config, 16_000)(key())
        return dqn.value(state, np.int32([0]), config)[0], state.value_bound

    for table, value, bound in [
        ({"reward": -20}, -200, 200),
        ({"reward": 0.01, "terminal": True}, 0.01, 0.01),
        ({"next_state": 1, "reward": [[3], [-50]], "terminal": [[0], [1]]}, -42, 50),
    ]:
        found, seen = learned(probes.table(**table)[1])
        assert found == pytest.approx(value, rel=0.03)
        assert_close(seen, bound, 1e-4)


def test_a_loss_of_ones_own_cannot_leave_c51_without_its_range():
    config = dqn.Config(head="c51", network=LINEAR)
    state = dqn.init(key(), jaxrl.env_spec("CartPole-v1"), config)
    with pytest.raises(InputError, match="the batch too"):
        dqn.apply_gradients(state, state.params, config)


def test_a_state_without_a_fitted_range_needs_the_one_that_it_had():
    config = dqn.Config(head="c51", network=LINEAR)
    state = dqn.init(key(), jaxrl.env_spec("CartPole-v1"), config.replace(value_min=0, value_max=9))
    with pytest.raises(InputError, match="no range of returns"):
        dqn.q_values(state, np.zeros((1, 4)), config)


def test_a_tasks_identity_has_its_settings_and_not_its_counters():
    class Scaled(Clock):
        def __init__(self, scale, shift=0):
            super().__init__(show=lambda time: np.float32([shift]))
            self.k, self.calls = scale, 0

        def step_env(self, *arguments):
            self.calls += 1
            return super().step_env(*arguments)

    used = Scaled(1)
    used.calls = 99
    first, *others = (
        identity(make_task((env, ClockParams())))
        for env in (Scaled(1), used, Scaled(4), Scaled(1, 2))
    )
    assert [first == other for other in others] == [True, False, False]


def test_training_past_a_spent_decay_learns_or_is_refused_untouched(tmp_path):
    config = dqn.Config(network=LINEAR, decay_steps=1_200, optimizer="sgd")
    options = {"eval_episodes": 0, "progress": False}
    short = jaxrl.train("CartPole-v1", config, 1_200, out=tmp_path / "a", **options).state()
    batch = blank(short.spec, 4).replace(reward=np.ones(4, "f4"))

    def moved(state):
        new, old = (x.params[0]["params"]["q"]["bias"][0] for x in (state, short))
        return float(new - old)

    undecayed = dqn.update(key(), short, batch, config.replace(decay_steps=None))[0]
    assert moved(dqn.update(key(), short, batch, config)[0]) == pytest.approx(
        moved(undecayed) / 10, rel=1e-2
    )
    assert moved(jaxrl.resume(tmp_path / "a", 1_400, progress=False).state()) > 0

    jaxrl.train(
        "CartPole-v1", config.replace(rate_after_decay=0), 1_200, out=tmp_path / "b", **options
    )
    before = (tmp_path / "b/manifest.json").read_text()
    with pytest.raises(InputError, match=r"would learn nothing.*decay_steps"):
        jaxrl.resume(tmp_path / "b", 1_400)
    assert (tmp_path / "b/manifest.json").read_text() == before


@pytest.mark.parametrize("word", ["no", "false", "False", "off", 0])
def test_a_word_for_false_is_false(word):
    assert jaxrl.MLP((8,), layer_norm=word, bfloat16=word) == jaxrl.MLP((8,))
    lake = jaxrl.make_env("FrozenLake-misc", is_slippery=word, published_protocol=word)
    assert lake[0] is jaxrl.make_env("FrozenLake-misc", is_slippery=False)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dqn --buffer-size 100.000", "100.000 is unclear. Write 100000 or 100."),
        ("dqn --steps 50.000", "Write 50000 or 50."),
        ("dqn --network MLP((1.024,))", "Write 1024."),
        ("dqn --network MLP((8,),layer_norm=maybe)", "layer_norm must be true or false"),
        ("dqn --sweep learning_starts=10,000", "commas separate values"),
        ("dqn --head c51 --atoms 1e9", "atoms must be between"),
        ("dqn --env DeepSea-bsuite --env-arg size=100000", "size must be between 1 and"),
        ("dqn --env DeepSea-bsuite --env-arg size=0", "size must be between 1 and"),
        ("dqn --env FrozenLake-misc --env-arg is_slippery=nope", "must be true or false"),
        ("dqn --lr 0.1", "Did you mean '--learning-rate'?"),
        ("ppo --n-steps 128", "Did you mean '--rollout-length'?"),
        ("dqn --n-steps 3", "Did you mean '--n-step'?"),
        ("ppo --total-timesteps 1", "Did you mean '--steps'?"),
        ("ppo --sweep ent_coef=0,1", "Did you mean 'entropy_weight'?"),
        ("ppo --verbose 1", "Unknown flag '--verbose'. See --help."),
    ],
)
def test_what_is_unclear_or_too_large_exits_at_once(arguments, message, capsys):
    algorithm, *flags = arguments.split()
    assert main(["train", algorithm, "--env", "CartPole-v1", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_config_file_is_as_careful_with_a_dot(tmp_path, capsys):
    (tmp_path / "a.toml").write_text("[config]\nvalue_max = 1.000\nbuffer_size = 100.000\n")
    assert main(["train", "dqn", "--env", "CartPole-v1", "--config", f"{tmp_path}/a.toml"]) == 2
    assert "buffer_size must be a whole number, and 100.000" in capsys.readouterr().err


def test_no_step_limit():
    env, params = jaxrl.make_env("CartPole-v1")
    named = jaxrl.make_env("CartPole-v1", {"max_steps_in_episode": None})
    for pair in named, (env, params.replace(max_steps_in_episode=None)):
        assert make_task(pair).time_limit is None


class Old:
    """The older interface, with five values."""

    action_space, observation_space = Clock().action_space, Clock().observation_space
    reset = Clock().reset_env

    def step(self, key, state, action, params):
        return Clock().step_env(key, state, action, params)


class OtherOld(Old):
    pass


def test_different_tasks_do_not_pass_for_the_same(tmp_path):
    def result(env, **options):
        config = jaxrl.q_learning.Config(network=LINEAR)
        return jaxrl.train(env, config, 4, eval_episodes=0, progress=False, **options)

    def cartpole(repeats=None, limit=2, **options):
        wrap = [functools.partial(wrappers.ActionRepeat, repeats=repeats)] if repeats else []
        return jaxrl.make_env("CartPole-v1", {"max_steps_in_episode": limit}, wrap)

    adapted = [
        result((jaxrl.FiveValueAdapter(kind(), time_limit=2, resets_on_done=False), ClockParams()))
        for kind in (Old, OtherOld)
    ]
    plain, once = result(cartpole()), result(cartpole(1), out=tmp_path)
    assert [x.environment for x in adapted] == ["Old", "OtherOld"]
    for pair in adapted, (plain, once):
        with pytest.raises(InputError, match="do not compare"):
            jaxrl.compare(dict(zip("ab", pair, strict=True)))
    with pytest.raises(InputError, match=r"repeats=1.*repeats=4"):
        jaxrl.resume(tmp_path, env=cartpole(4))

    table = jaxrl.compare({"a": plain, "b": result(tuple(cartpole(limit=3)))})
    assert table["env.max_steps_in_episode"].tolist() == [2, 3]
    assert "env.gravity" not in table


@pytest.mark.parametrize("episodes", [41, 500])
def test_the_mean_of_equal_returns_is_that_return(episodes):
    config = jaxrl.q_learning.Config(network=LINEAR, learning_rate=1e-9)
    env = jaxrl.make_env("MountainCar-v0", {"max_steps_in_episode": 25})
    result = jaxrl.train(env, config, 4, eval_episodes=episodes, progress=False)
    assert result.scores().tolist() == [-25]
