"""The fused replay loop, through `jaxrl.make_train`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import probes
import pytest
from probes import assert_close, assert_same, key, keys

import jaxrl
from jaxrl import InputError, Transition, dqn, replay
from jaxrl.loops import run as streams

TABULAR = dqn.Config(
    network=jaxrl.MLP(()),
    optimizer="sgd",
    max_grad_norm=None,
    loss="mse",
    learning_rate=0.2,
    gamma=0.8,
    epsilon_end=1.0,
    target_period=20,
    num_envs=8,
    batch_size=16,
    buffer_size=16_000,
    learning_starts=4_000,
)
SEEDS = 32
TARGETS = ["max", "double", "clipped", "two_estimators"]


@functools.cache
def learner(target, n_step):
    """One program for every probe: the environment's tables and the config's numbers are traced."""

    def learn(seed, params, config):
        run = jaxrl.make_train((probes.TABLE, params), config, steps=24_000)
        state, metrics = run(jaxrl.seed_key(seed))
        return dqn.q_values(state, np.arange(2), config), metrics

    return jax.jit(jax.vmap(learn, (0, None, None)))


def learned(env, target="max", n_step=1, **numbers):
    config = TABULAR.replace(target=target, n_step=n_step, **numbers)
    return jax.device_get(learner(target, n_step)(np.arange(SEEDS), env[1], config))


def assert_values(q, expected):
    np.testing.assert_allclose(q, np.broadcast_to(expected, q.shape), atol=0.02)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.long
def test_the_best_next_action_is_discounted_back(target):
    first, second = np.linspace(0, 0.7, 8), np.array([0, -1, 2, 0.5, 0, 1, -2, 0])
    assert_values(learned(probes.two_steps(first, second), target)[0], [first + 0.8 * 2, second])


@pytest.mark.parametrize(("target", "n_step"), [*((t, 1) for t in TARGETS), ("max", 3)])
def test_a_time_limit_is_no_termination(target, n_step):
    q, metrics = learned(probes.forever(limit=5), target, n_step)
    assert_values(q, 1 / (1 - 0.8))
    assert (metrics["train_return"] == 5).all() and (metrics["episode_length"] == 5).all()


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_time_limit_bootstraps_from_the_last_observation_not_the_reset_one(n_step):
    # State 0 pays nothing and leads to state 1, which pays 1 for ever.
    env = probes.table(next_state=1, reward=[[0], [1]], limit=2)
    assert_values(learned(env, n_step=n_step)[0], [[4], [5]])


@pytest.mark.parametrize("n_step", [1, 3])
def test_termination_wins_over_a_time_limit(n_step):
    assert_values(learned(probes.two_steps(limit=2), n_step=n_step)[0], [[0.8], [1]])


def test_max_overestimates_and_the_other_targets_less():
    # Every true value is 0, but the second reward is noise, so the best estimate there is positive.
    env = probes.two_steps(second=0, noise=2)
    start = {t: learned(env, t, gamma=1, learning_rate=0.5)[0][:, 0].mean(-1) for t in TARGETS}
    bias = {t: (x.mean(), x.std() / math.sqrt(SEEDS)) for t, x in start.items()}
    mean, error = bias.pop("max")
    assert mean > 5 * error
    for other_mean, other_error in bias.values():
        assert mean - other_mean > 3 * math.hypot(error, other_error)


def test_logged_points_cover_the_run():
    _, metrics = learned(probes.forever(limit=5))
    steps = 4_000 + 200 * np.arange(1, 101)
    assert (metrics["step"] == steps).all()
    assert (metrics["updates"] == (steps - 4_000) // 8).all()
    assert (metrics["episodes"] == steps // 5).all()


def test_metrics_do_not_grow_with_the_run():
    run = jaxrl.make_train(probes.forever(), TABULAR, steps=1e9)
    assert {x.shape for x in jax.eval_shape(run, key())[1].values()} == {(100,)}


# Each update adds 1 to every weight, so the weights themselves count updates and syncs.
COUNTING = optax.stateless(lambda grads, params: jax.tree.map(jnp.ones_like, grads))


@pytest.mark.parametrize(
    ("num_envs", "ratio", "steps", "updates"),
    [
        (7, 0.25, 301, 70),  # 21 warm-up steps, and 280 more at 1.75 updates an iteration
        (3, 0.1, 300, 27),  # 21, and 279 more at 0.9 updates in three rounds
        (13, 3.0, 65, 117),  # 26, and 39 more
    ],
)
@pytest.mark.long
def test_update_and_sync_counts(num_envs, ratio, steps, updates):
    config = TABULAR.replace(
        num_envs=num_envs,
        replay_ratio=ratio,
        learning_starts=20,
        buffer_size=50,
        optimizer=COUNTING,
        learning_rate=dqn.Config.learning_rate,
        target_period=4,
        tau=0.01,
    )
    run = jaxrl.make_train(probes.forever(), config, steps - 2)  # rounds up to a whole iteration
    state, metrics = jax.device_get(jax.jit(lambda seed: run(jaxrl.seed_key(seed)))(0))
    assert (metrics["step"][-1], metrics["updates"][-1], state.updates) == (steps, updates, updates)
    target = 0
    for update in range(4, updates + 1, 4):
        target = 0.99 * target + 0.01 * update
    assert_close(state.params[0]["params"]["q"]["bias"][0], updates)
    assert_close(state.target_params[0]["params"]["q"]["bias"][0], target)


ENV = jaxrl.make_env("CartPole-v1", {"max_steps_in_episode": 11})
SMALL = dqn.Config(
    network=jaxrl.MLP((8,)),
    num_envs=3,
    replay_ratio=2 / 3,
    batch_size=8,
    buffer_size=57,
    learning_starts=12,
    n_step=2,
    target_period=3,
    epsilon_steps=60,
    epsilon_end=0.0,
    decay_steps=132,
    learning_rate=0.01,
)
RUN = jaxrl.make_train(ENV, SMALL, steps=12 + 3 * 40)
init = jax.jit(RUN.init)


def advance(carry, iterations, **changes):
    return RUN.advance(carry, jnp.int32(iterations), **changes)  # one program for any count


@pytest.fixture(scope="module")
def mapped():
    """A program over seeds and learning rates."""

    def train(key, rate):
        return jaxrl.make_train(ENV, SMALL.replace(learning_rate=rate), RUN.steps)(key)

    return jax.jit(jax.vmap(train)).lower(keys(2), np.zeros(2, "f4")).compile()


def test_the_fused_loop_equals_a_plain_python_loop():
    (env, params), spec = ENV, jaxrl.env_spec(ENV)

    @jax.jit
    def begin(root):
        reset_keys = jax.random.split(streams.stream(root, streams.RESET), 3)
        state = dqn.init(streams.stream(root, streams.AGENT), spec, SMALL)
        return state, replay.init(spec, 57, 3), *jax.vmap(env.reset, (0, None))(reset_keys, params)

    @jax.jit
    def keys_of(root, purpose, index):
        key = jax.random.fold_in(streams.stream(root, purpose), index)
        collect_key, learn_key, _ = jax.random.split(key, 3)
        return key, collect_key, jax.random.split(learn_key, 2)

    @jax.jit
    def collect(key, step, state, ring, obs, env_state):
        act_key, env_key = jax.random.split(key)
        action, _ = dqn.act(act_key, state, obs, SMALL, step)
        new_obs, env_state, reward, *flags, info = jax.vmap(env.step, (0, 0, 0, None))(
            jax.random.split(env_key, 3), env_state, action, params
        )
        transition = Transition(obs, action, reward, info["final_observation"], *flags)
        return transition.done, replay.add(ring, transition), new_obs, env_state

    @jax.jit
    def learn(key, state, ring):
        sample_key, update_key = jax.random.split(key)
        batch = replay.sample(sample_key, ring, 8, 2, SMALL.gamma)
        return dqn.update(update_key, state, batch, SMALL)

    state, *world = begin(key())
    ends, losses = [], []
    for index in range(4):
        done, *world = collect(keys_of(key(), streams.START, index)[0], 3 * index, state, *world)
        ends.append(done)
    for index in range(40):
        _, collect_key, learn_keys = keys_of(key(), streams.ITERATIONS, index)
        done, *world = collect(collect_key, 12 + 3 * index, state, *world)
        ends.append(done)
        for learn_key in np.asarray(learn_keys):
            state, metrics = learn(learn_key, state, world[0])
            losses.append(metrics.loss)

    carry, metrics = advance(init(key()), 40)
    assert_close((carry.state, carry.memory), (state, world[0]), 1e-4)
    # CartPole pays 1 a step, so an environment's finished episodes earned the time of its last end.
    finished = sum(np.flatnonzero(column)[-1] + 1 for column in np.transpose(ends))
    assert metrics["episodes"] == np.sum(ends)
    assert_close(metrics["train_return"], finished / np.sum(ends))
    assert_close(metrics["loss"], np.mean(losses), 1e-4)


def test_pieces_equal_the_whole():
    carry = init(key())
    for iterations in (1, 0, 16, 23):
        carry, _ = advance(carry, iterations)
    assert_same(carry, advance(init(key()), 40)[0])
    # Under `jit` the config is constant, and folding constants can change the last bit.
    assert_close(carry.state, jax.jit(RUN)(key())[0], 1e-4)


def test_vmap_over_seeds_and_hyperparameters_equals_separate_runs(mapped):
    rates = np.float32([0.01, 0.03])
    states, _ = jax.device_get(mapped(keys(2), rates))
    for seed, rate in enumerate(rates):
        alone, _ = advance(init(key(seed)), 40, config=SMALL.replace(learning_rate=rate))
        assert_close(jax.tree.map(lambda x, i=seed: x[i], states), alone.state, 1e-3)


def test_two_seeds_share_no_weights_resets_or_exploration():
    a, b = (jax.device_get(init(key(seed))) for seed in (0, 1))
    kernels = [carry.state.params[0]["params"]["q"]["kernel"] for carry in (a, b)]
    assert not np.isin(*kernels).any()
    assert len(np.unique([a.memory.data.obs[:3], b.memory.data.obs[:3]])) == 2 * 3 * 4
    # With one agent and only random actions, any difference comes from exploration.
    random = SMALL.replace(epsilon_end=1)
    actions = [
        advance(a.replace(key=key(s)), 19, config=random)[0].memory.data.action for s in (0, 1)
    ]
    assert 0.25 < np.mean(np.equal(*actions)) < 0.75


def test_advance_takes_new_numbers_but_not_new_sizes():
    start = init(key())
    frozen, short = SMALL.replace(learning_rate=0), ENV[1].replace(max_steps_in_episode=1)
    carry, metrics = advance(start, 10, config=frozen, env_params=short)
    assert_close(carry.state.params, start.state.params, 0)
    assert metrics["episodes"] == 30
    with pytest.raises(InputError, match="only numbers"):
        RUN.advance(start, 1, config=SMALL.replace(batch_size=4))


def test_a_warm_start_keeps_the_agent():
    state = advance(init(key()), 5)[0].state
    assert_close(init(key(1), state).state.params, state.params, 0)
    other = jaxrl.make_train(ENV, SMALL.replace(dueling=True), RUN.steps)
    with pytest.raises(InputError, match="state does not fit"):
        other.init(key(), state)


def test_a_warm_start_from_a_finished_decay_learns_or_is_refused():
    state = advance(init(key()), 40)[0].state  # its learning rate has just reached 0
    try:
        carry = RUN.init(key(1), state)
    except InputError as error:
        assert "decay_steps" in str(error)
    else:
        kernels = [
            x.params[0]["params"]["q"]["kernel"] for x in (state, advance(carry, 9)[0].state)
        ]
        assert not np.array_equal(*kernels)


@pytest.mark.long
def test_the_gradient_through_a_run_equals_a_finite_difference():
    # Actions are all random, so the result is continuous in gamma.
    config = TABULAR.replace(
        optimizer="adam", learning_rate=0.05, target="max", target_period=2, learning_starts=16
    )

    def value(gamma):
        changed = config.replace(gamma=gamma, buffer_size=64)
        state, _ = jaxrl.make_train(probes.forever(), changed, steps=400)(jaxrl.seed_key(0))
        return dqn.q_values(state, np.arange(2), changed).mean()

    value_and_grad = jax.jit(jax.value_and_grad(value))
    (low, _), (_, gradient), (high, _) = (value_and_grad(x) for x in (0.499, 0.5, 0.501))
    assert gradient > 0.1
    assert gradient == pytest.approx((float(high) - float(low)) / 0.002, rel=0.03)


@pytest.mark.parametrize(
    ("env", "make_key"), [("CartPole-v1", jax.random.key), ("Breakout-MinAtar", jaxrl.seed_key)]
)
@pytest.mark.long
def test_the_whole_program_lowers_for_accelerators(env, make_key):
    run = jaxrl.make_train(env, "dqn")
    program = jax.jit(jax.vmap(lambda seed: run(make_key(seed))))
    exported = jax.export.export(program, platforms=["cuda", "tpu"])(np.uint32([0, 1]))
    text = exported.mlir_module()
    assert "stablehlo.while" in text
    assert not [word for word in ("callback", "stablehlo.send", "outfeed") if word in text]


@probes.only_on_cpu
def test_the_loop_never_copies_the_replay_buffer(mapped):
    assert probes.copies_in_loops(mapped.as_text(), SMALL.buffer_size) == []


@probes.only_on_cpu
@pytest.mark.parametrize("jit", [jax.jit, jaxrl.jit])
@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        ("Pendulum-v1", jaxrl.td3, {}),
        ("CartPole-v1", dqn, {"prioritized": True, "n_step": 2}),
        ("CartPole-v1", dqn, {"prioritized": True, "batch_size": 1, "max_grad_norm": None}),
    ],
)
@pytest.mark.long
def test_nor_does_it_with_one_environment_or_priorities(jit, env, algorithm, settings):
    small = {"num_envs": 1, "replay_ratio": 1, "learning_starts": 0, "network": jaxrl.MLP(())}
    run = jaxrl.make_train(env, algorithm.Config(buffer_size=4_816, **small, **settings), 99)
    program = jit(run).lower(jaxrl.seed_key(0)).compile()
    assert probes.copies_in_loops(program.as_text(), 4_816) == []


@probes.only_on_cpu
def test_a_copy_in_a_loop_would_be_noticed():
    def swap(i, pair):
        return pair[1].at[i].set(1), pair[0]

    program = jax.jit(lambda pair: jax.lax.fori_loop(0, 9, swap, pair))
    assert probes.copies_in_loops(program.lower((np.ones(57),) * 2).compile().as_text(), 57)
