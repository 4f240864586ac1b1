"""Features, and the value methods against the textbook's pseudocode on the same transitions."""

import itertools

import jax
import numpy as np
import pytest
from by_hand import LINEAR, descended, linear, pick, random_batch, random_state
from probes import assert_close, key, two_steps

import jaxrl
from jaxrl import (
    Box,
    Discrete,
    InputError,
    Spec,
    States,
    Transition,
    pqn,
    prediction,
    q_learning,
    sarsa,
)
from jaxrl.envs.adapt import make_task

SPEC, GAMMA, ALPHA, EPSILON = Spec(Discrete(4), Discrete(3)), 0.9, 0.3, 0.2
SETTINGS = {"gamma": GAMMA, "learning_rate": ALPHA}
CONTROL = SETTINGS | {"epsilon_start": EPSILON, "epsilon_end": EPSILON}
PLANE = Spec(Box([0, -2], [1, 2], (2,)), Discrete(3))


def features(kind, spec, obs):
    """The dense feature vectors of a batch of observations."""
    rows, values = jax.device_get(jax.jit(jax.vmap(lambda x: kind.active(spec, x)))(obs))
    assert rows.min() >= 0
    dense = np.zeros((len(rows), kind.size(spec)))
    np.add.at(dense, (np.arange(len(rows))[:, None], rows), values)
    return dense


def test_aggregation_cuts_each_dimension_into_equal_groups():
    walk = Spec(Discrete(1_000), Discrete(1))
    found = features(jaxrl.Aggregation(10), walk, np.arange(1_000))
    assert_close(found, np.eye(10).repeat(100, 0))
    obs = np.float32([[0, -2], [0.6, -1], [0.4, 1], [1, 2], [-5, 7]])  # the last is out of bounds
    assert_close(features(jaxrl.Aggregation(2), PLANE, obs), np.eye(4)[[0, 1, 2, 3, 2]])


def test_two_points_share_a_tile_in_the_tilings_whose_grids_do_not_part_them():
    unit = np.r_[np.random.default_rng(0).random((60, 2)), [[0, 0], [1, 1], [0, 1], [1, 0]]]
    found = features(jaxrl.TileCoding(4, 3), PLANE, np.float32(unit * [1, 4] - [0, 2]))
    # The book's asymmetric offsets: tiling k moves by k * (1, 3) quarters of a tile.
    cells = np.floor(3 * unit[:, None] + np.arange(4)[:, None] * [1, 3] / 4)
    assert_close(found @ found.T, (cells[:, None] == cells).all(-1).sum(-1))


def test_the_fourier_basis():
    x, y = 0.3, 0.75
    expected = [np.cos(np.pi * (i * x + j * y)) for i in range(3) for j in range(3)]
    assert_close(features(jaxrl.Fourier(2), PLANE, np.float32([[0.3, 1]]))[0], np.array(expected))


@pytest.mark.parametrize(
    ("name", "fields", "count"),
    [
        ("FrozenLake-misc", None, 11),
        ("FourRooms-misc", ("pos",), 100),
        ("DeepSea-bsuite", ("row", "column"), 36),
        ("Catch-bsuite", ("ball_x", "ball_y", "paddle_x"), 195),
    ],
)
def test_a_table_gives_each_state_of_a_finite_task_its_own_row(name, fields, count):
    task = make_task(name)

    def step(envs, key):
        action_key, env_key = jax.random.split(key)
        after, moved, _ = task.step(env_key, envs, task.spec.action.sample(action_key, 64))
        rows = jax.vmap(lambda obs: jaxrl.Table().row(task.spec, obs))
        truth = [getattr(envs.state, field) for field in fields] if fields else [envs.obs]
        return after, (rows(moved.obs), rows(moved.next_obs), truth)

    play = jax.jit(lambda k: jax.lax.scan(step, task.reset(k, 64), jax.random.split(k, 500))[1])
    rows, next_rows, truth = jax.device_get(play(key()))
    truth = np.concatenate([x.reshape(rows.size, -1) for x in truth], 1)
    pairs = np.unique(np.c_[rows.ravel(), truth], axis=0)
    assert len(pairs) == len(np.unique(rows)) == len(np.unique(truth, axis=0)) >= count
    for found in rows, next_rows:
        assert found.min() >= 0 and found.max() < jaxrl.Table().size(task.spec)


def test_a_table_indexes_a_users_integer_observations_and_marks_impossible_ones():
    spec = Spec({"at": Box([-1, 2], [1, 3], (2,), np.int32), "key": Discrete(2)}, Discrete(2))
    states = np.int32([*itertools.product([-1, 0, 1], [2, 3], [0, 1]), (2, 2, 0), (0, 1, 0)])
    found = features(jaxrl.Table(), spec, {"at": states[:, :2], "key": states[:, 2]})
    assert_close(found[:12] @ found[:12].T, np.eye(12))
    assert found.shape[1] == 12 and np.isnan(found[12:]).any(1).all()
    own = jaxrl.Table(3, lambda obs: obs[0] * 4)
    found = features(own, PLANE, np.float32([[0, 0], [0.5, 0], [0.75, 0]]))
    assert_close(found[:2], np.eye(3)[[0, 2]])
    assert np.isnan(found[2]).any()


def episodes(lengths, cut, seed=0):
    """Random `(states, actions, rewards, terminated)`. Time limits end the episodes in `cut`."""
    rng = np.random.default_rng(seed)
    return [
        (rng.integers(4, size=n + 1), rng.integers(3, size=n + 1), rng.normal(size=n), i not in cut)
        for i, n in enumerate(lengths)
    ]


def steps_of(episode):
    states, actions, rewards, terminated = episode
    last = np.arange(len(rewards)) == len(rewards) - 1
    states, actions = np.int32(states), np.int32(actions)
    fields = states[:-1], actions[:-1], np.float32(rewards), states[1:]
    return Transition(*fields, last & terminated, last & (not terminated), next_action=actions[1:])


def as_rollout(played):
    return jax.tree.map(lambda *x: np.concatenate(x)[:, None], *map(steps_of, played))


def as_episodes(played):
    longest = max(len(episode[2]) for episode in played)
    steps = [steps_of(x).replace(mask=np.ones(len(x[2]), bool)) for x in played]
    batch = jax.tree.map(
        lambda *x: np.stack([np.pad(y, (0, longest - len(y))) for y in x], 1), *steps
    )
    return batch.replace(reward=np.where(batch.mask, batch.reward, np.float32(np.nan)))


def n_step_targets(episode, n, bootstrap):
    """The book's `(tau, G)`, each computed only once the update before it has been made."""
    _, _, rewards, terminated = episode
    for tau in range(len(rewards)):
        end = min(tau + n, len(rewards))
        target = sum(GAMMA ** (i - tau) * rewards[i] for i in range(tau, end))
        if end < len(rewards) or not terminated:
            target += GAMMA ** (end - tau) * bootstrap(end)
        yield tau, target


PLAYED = episodes([5, 1, 7, 2, 6, 3], cut={2, 3})
TRUTH = {"true_values": (1, -1, 2, 0), "state_weights": (1, 2, 3, 4)}
FOURIER = np.cos(np.pi * np.outer((np.arange(4) + 0.5) / 4, range(3)))


@pytest.mark.parametrize(
    ("method", "n", "network", "basis"),
    [
        ("td", 1, jaxrl.Fourier(2), FOURIER),
        ("td", 3, jaxrl.Fourier(2), FOURIER),
        ("td", 99, jaxrl.Fourier(2), FOURIER),
        ("monte_carlo", 1, jaxrl.Aggregation(2), np.eye(2).repeat(2, 0)),
    ],
)
def test_prediction_follows_the_book(method, n, network, basis):
    config = prediction.Config(method=method, n_step=n, network=network, **SETTINGS, **TRUTH)
    state = random_state(prediction, SPEC, config)
    w, errors = np.float64(state.estimate.params[:, 0]), []
    for episode in PLAYED:
        x = basis[episode[0]]
        window = (n, lambda t, x=x, w=w: x[t] @ w) if method == "td" else (99, lambda t: 0)
        for tau, target in n_step_targets(episode, *window):
            errors.append(target - x[tau] @ w)
            w += ALPHA * errors[-1] * x[tau]
    new, metrics = jax.jit(prediction.update)(key(), state, as_episodes(PLAYED), config)
    assert_close(np.ravel(new.estimate.params), w)
    assert_close(metrics.loss, np.mean(np.square(errors)) / 2)
    assert_close(metrics.value_error, (basis @ w - [1, -1, 2, 0]) ** 2 @ [0.1, 0.2, 0.3, 0.4])
    assert new.updates == 24


def test_prediction_skips_an_episode_that_is_all_padding():
    config = prediction.Config(n_step=1, network=jaxrl.Fourier(2), **SETTINGS, **TRUTH)
    state, batch = random_state(prediction, SPEC, config), as_episodes(PLAYED)
    batch.mask[:, -1] = False
    empty_first = jax.tree.map(lambda x: np.roll(x, 1, 1), batch)
    update = jax.jit(prediction.update)
    assert_close(update(key(), state, empty_first, config), update(key(), state, batch, config))


def started(algorithm, config, spec=SPEC):
    """A real first state, but with random weights."""
    state = jax.jit(algorithm.init, static_argnums=1)(key(), spec, config)
    return state.replace(estimates=random_state(algorithm, spec, config).estimates)


@pytest.mark.parametrize(("n", "expected"), [(1, False), (1, True), (3, False), (3, True)])
def test_sarsa_follows_the_book(n, expected):
    config = sarsa.Config(n_step=n, expected=expected, **CONTROL)
    state = started(sarsa, config)
    q, tables = np.float64(state.estimates[0].params), []
    for episode in PLAYED:
        states, actions, rewards, _ = episode

        def bootstrap(t, states=states, actions=actions, rewards=rewards):
            mean = (1 - EPSILON) * q[states[t]].max() + EPSILON * q[states[t]].mean()
            return mean if expected or t == len(rewards) else q[states[t], actions[t]]

        for tau, target in n_step_targets(episode, n, bootstrap):
            q[states[tau], actions[tau]] += ALPHA * (target - q[states[tau], actions[tau]])
            tables.append(q.copy())
    # Rollouts of two steps, so that windows span several of them. The newest n - 1 steps wait.
    for time in range(0, 24, 2):
        piece = jax.tree.map(lambda x, time=time: x[time : time + 2], as_rollout(PLAYED))
        state, _ = jax.jit(sarsa.update)(key(), state, piece, config)
    assert_close(state.estimates[0].params, tables[24 - n])
    assert state.steps == 24


def test_n_step_sarsa_keeps_environments_apart_in_a_table_whose_states_start_at_one():
    spec = Spec(Box(1, 6, (), np.int32), Discrete(1))
    config = sarsa.Config(n_step=2, num_envs=2, gamma=0.5, learning_rate=1)
    obs, never = np.int32([[1, 4], [2, 5]]), np.zeros((2, 2), bool)
    reward = np.float32([[1, 10], [2, 20]])
    batch = Transition(obs, 0 * obs, reward, obs + 1, never, never, next_action=0 * obs)
    learn = jax.jit(lambda k: sarsa.update(k, sarsa.init(k, spec, config), batch, config))
    state, metrics = learn(key())
    assert_close(np.ravel(state.estimates[0].params), np.array([2, 0, 0, 20, 0, 0]))
    assert np.isfinite(metrics.loss)


def test_expected_sarsa_expects_the_policy_that_it_follows_after_a_warm_start():
    # A warm start begins the exploration schedule again, however old the state is.
    config = sarsa.Config(expected=True, epsilon_start=1, epsilon_end=0, epsilon_steps=100)
    run = jaxrl.make_train(two_steps(), config, steps=1)
    state = random_state(sarsa, run.setup.task.spec, config)
    first_step = jax.jit(lambda state: run.advance(run.init(key(), state), 1)[0].state.estimates)
    assert_close(first_step(state.replace(steps=np.int32(100))), first_step(state))


def transitions(batch):
    names = "obs", "action", "reward", "next_obs", "terminated"
    return zip(*(getattr(batch, name).ravel() for name in names), strict=True)


def test_q_learning_follows_the_book_as_its_step_size_decays():
    config = q_learning.Config(**CONTROL, decay_steps=100)
    state = random_state(q_learning, SPEC, config).replace(steps=np.int32(50))
    batch, q, errors = random_batch(SPEC, 6, 4), np.float64(state.estimates[0].params), []
    for s, a, reward, after, terminated in transitions(batch):
        errors.append(reward + GAMMA * (not terminated) * q[after].max() - q[s, a])
        q[s, a] += ALPHA / 2 * errors[-1]
    new, metrics = jax.jit(q_learning.update)(key(), state, batch, config)
    assert_close(new.estimates[0].params, q)
    assert_close(metrics.td_error, np.reshape(errors, (6, 4)))
    assert (new.steps, new.updates) == (74, 24)


def test_double_q_learning_updates_one_table_by_the_others_value_of_its_choice():
    config = q_learning.Config(**CONTROL, double=True)
    state, batch = random_state(q_learning, SPEC, config), random_batch(SPEC, 200, 1)
    new, metrics = jax.device_get(jax.jit(q_learning.update)(key(), state, batch, config))
    q, coins = np.float64([estimate.params for estimate in state.estimates]), []
    for (s, a, reward, after, ended), error in zip(
        transitions(batch), metrics.td_error, strict=True
    ):
        values = np.array([q[1 - i, after, q[i, after].argmax()] for i in (0, 1)])
        errors = reward + GAMMA * (not ended) * values - q[:, s, a]
        coins.append(np.abs(errors - error).argmin())  # the reported error gives the coin away
        q[coins[-1], s, a] += ALPHA * errors[coins[-1]]
    assert_close(np.stack([estimate.params for estimate in new.estimates]), q)
    assert 0.38 < np.mean(coins) < 0.62
    assert_close(jax.jit(q_learning.q_values)(new, np.arange(4), config), q.mean(0))


def test_a_network_takes_one_semi_gradient_step_on_the_whole_rollout():
    config, batch = q_learning.Config(**LINEAR), random_batch(PLANE, 3, 2)
    state = random_state(q_learning, PLANE, config)
    params = state.estimates[0].params
    target = batch.reward + GAMMA * ~batch.terminated * linear(params, batch.next_obs).max(-1)

    def loss(params):
        return np.mean((target - pick(linear(params, batch.obs), batch.action)) ** 2) / 2

    new, _ = jax.jit(q_learning.update)(key(), state, batch, config)
    assert_close(new.estimates[0].params, descended(loss, params))


def test_acting_breaks_ties_at_random_among_the_offered_actions():
    spec = Spec(Discrete(2), Discrete(4), States(2, lambda obs: obs, action_counts=(2, 4)))
    config = q_learning.Config(**CONTROL)
    state = random_state(q_learning, spec, config)
    state.estimates[0].params[:] = [[-1, -2, 9, 9], [0, 3, 3, 1]]
    obs = np.arange(2, dtype="i4").repeat(20_000)
    actions = np.reshape(jax.jit(q_learning.act)(key(), state, obs, config)[0], (2, -1))
    shares = np.array([np.bincount(x, minlength=4) / 20_000 for x in actions])
    assert_close(shares, np.array([[0.9, 0.1, 0, 0], [0.05, 0.45, 0.45, 0.05]]), 0.01)
    assert actions[0].max() == 1


def test_pqn_regresses_on_lambda_returns_that_stay_fixed_through_the_epochs():
    config = pqn.Config(**LINEAR, td_lambda=0.6, epochs=2, minibatches=1)
    state, batch = random_state(pqn, PLANE, config), random_batch(PLANE, 5, 1)
    best = linear(state.q.params, batch.next_obs).max(-1)
    target = batch.reward + GAMMA * ~batch.terminated * best
    target[0] += GAMMA * 0.6 * (target[1] - best[0])  # every later step ends its trace

    def loss(params):
        return np.mean((target - pick(linear(params, batch.obs), batch.action)) ** 2) / 2

    new, _ = jax.jit(pqn.update)(key(), state, batch, config)
    assert_close(new.q.params, descended(loss, descended(loss, state.q.params)))
    assert (new.steps, new.updates) == (5, 2)
    fresh = jax.eval_shape(lambda: pqn.init(key(), PLANE, pqn.Config()))
    assert "LayerNorm_0" in fresh.q.params["params"]["torso"]


def test_sarsa_needs_the_next_action():
    state = random_state(sarsa, SPEC, sarsa.Config())
    with pytest.raises(InputError, match="next_action"):
        sarsa.update(key(), state, random_batch(SPEC, 2, 1), sarsa.Config())
