"""DQN's pure functions, on Q-tables small enough to work through by hand."""

import pickle

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from probes import assert_close, key, keys

import jaxrl
from jaxrl import Box, Discrete, InputError, Spec, Transition, dqn

# With one-hot observations and no hidden layer, the kernel is the Q-table.
SPEC = Spec(Discrete(2), Discrete(3))
CONFIG = dqn.Config(
    network=jaxrl.MLP(()),
    optimizer="sgd",
    learning_rate=0.1,
    gamma=0.5,
    loss="mse",
    max_grad_norm=None,
)
# In state 1 the online tables prefer actions 1 and 2, and both frozen ones action 0.
ONLINE = [[1, 2, 3], [0, 5, 1]], [[2, 0, 1], [1, 0, 4]]
FROZEN = [[0, 0, 0], [10, 6, 2]], [[0, 0, 0], [12, 8, 4]]

# From state 0 to state 1: an ordinary step, a truncated one, a terminal one, and one that is both.
BATCH = Transition(
    obs=np.int32([0, 0, 0, 0]),
    action=np.int32([0, 1, 2, 0]),
    reward=np.float32([1, 2, 2.5, -2]),
    next_obs=np.int32([1, 1, 1, 1]),
    terminated=np.array([False, False, True, True]),
    truncated=np.array([False, True, False, True]),
)
# With the double target, y = [4, 5, 2.5, -2] and Q = [1, 2, 3, 1].
ERROR = np.array([3, 3, -0.5, -3])
GRADIENT = np.array([0, -1.5, 0.25])  # of the mean squared error, for Q(0, .) and for the bias

update, act, q_values = jax.jit(dqn.update), jax.jit(dqn.act), jax.jit(dqn.q_values)


def blank(config, spec=SPEC):
    shapes = jax.eval_shape(lambda k: dqn.init(k, spec, config), key())
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def with_tables(config, online=ONLINE):
    state = blank(config)
    for networks, tables in [(state.params, online), (state.target_params, FROZEN)]:
        for network, table in zip(networks, tables, strict=False):
            network["params"]["q"]["kernel"][:] = table
    return state


def table_of(networks, index=0):
    return np.asarray(networks[index]["params"]["q"]["kernel"])


def first_step(config, batch=BATCH):
    """How one update moves Q(0, .), and its metrics."""
    state, metrics = update(key(), with_tables(config), batch, config)
    return table_of(state.params)[0] - ONLINE[0][0], metrics


@pytest.mark.parametrize(
    ("target", "next_values"),
    [("max", [10]), ("double", [6]), ("clipped", [4, 4]), ("two_estimators", [8, 2])],
)
def test_targets(target, next_values):
    config = CONFIG.replace(target=target)
    expected = [[1 + v / 2, 2 + v / 2, 2.5, -2] for v in next_values]
    assert_close(jax.jit(dqn.td_targets)(with_tables(config), BATCH, config), np.array(expected))


def test_squared_loss_and_its_semi_gradient():
    state, metrics = update(key(), with_tables(CONFIG), BATCH, CONFIG)
    assert_close(metrics.td_error, ERROR)
    assert_close((metrics.loss, metrics.q_value), (27.25 / 4, 7 / 4))
    assert_close(table_of(state.params), np.array([[1, 2.15, 2.975], [0, 5, 1]]))
    assert state.updates == 1


def test_huber_loss():
    moved, metrics = first_step(CONFIG.replace(loss="huber"))
    assert_close(metrics.loss, (2.5 + 2.5 + 0.125 + 2.5) / 4)
    assert_close(moved, 0.1 * np.array([1 - 1, 1, -0.5]) / 4)


def test_weights_scale_the_loss_but_not_the_td_error():
    moved, metrics = first_step(CONFIG, BATCH.replace(weight=np.float32([2, 0, 4, 1])))
    assert_close((metrics.loss, metrics.td_error), ((18 + 0 + 1 + 9) / 4, ERROR))
    assert_close(moved, 0.1 * 2 * np.array([6 - 3, 0, -2]) / 4)


def test_a_window_of_k_steps_bootstraps_with_gamma_to_the_k():
    _, metrics = first_step(CONFIG, BATCH.replace(steps=np.int32([3, 2, 2, 1])))
    assert_close(metrics.td_error, np.array([6 / 8, 6 / 4, -0.5, -3]))


def test_each_of_two_estimators_learns_from_its_own_share():
    config = CONFIG.replace(target="two_estimators")
    batch = BATCH.replace(extras={"learner": np.array([True, False, False, True])})
    state, metrics = update(key(), with_tables(config), batch, config)
    assert_close(metrics.td_error, np.array([2 - 2, 6 - 2, 2.5 - 3, -2 - 2]))
    assert_close(table_of(state.params, 0)[0], np.array([1, 2.2, 2.975]))
    assert_close(table_of(state.params, 1)[0], np.array([1.8, 0, 1]))


def test_both_clipped_networks_learn_from_every_sample():
    config = CONFIG.replace(target="clipped")
    state, _ = update(key(), with_tables(config), BATCH, config)
    # y = [3, 4, 2.5, -2], and the loss is a mean over four samples and two networks.
    assert_close(table_of(state.params, 0)[0], [1, 2, 3] + 0.025 * np.array([2 - 3, 2, -0.5]))
    assert_close(table_of(state.params, 1)[0], [2, 0, 1] + 0.025 * np.array([1 - 4, 4, 1.5]))


def test_two_estimators_act_on_their_mean_and_toss_a_fair_coin():
    config = CONFIG.replace(target="two_estimators", epsilon_start=0.5)
    state = with_tables(config)
    assert_close(
        q_values(state, np.int32([0, 1]), config), np.array([[1.5, 1, 2], [0.5, 2.5, 2.5]])
    )
    action, extras = jax.device_get(act(key(), state, np.zeros(20_000, "i4"), config))
    for chosen in range(3):  # the coin must not depend on the action
        assert extras["learner"][action == chosen].mean() == pytest.approx(0.5, abs=0.03)


def test_dueling_head():
    config = CONFIG.replace(dueling=True)
    state = with_tables(config)
    state.params[0]["params"]["value"]["kernel"][:] = [[10], [20]]
    assert_close(q_values(state, np.int32([0, 1]), config), np.array([[9, 10, 11], [18, 23, 19]]))


@pytest.mark.parametrize(("period", "tau"), [(3, 1.0), (1, 0.25), (2, 0.5)])
def test_target_syncs(period, tau):
    config = CONFIG.replace(target_period=period, tau=tau)
    state, expected = with_tables(config), np.float32(FROZEN[0])
    for count in range(1, 8):
        state, _ = update(key(), state, BATCH, config)
        if count % period == 0:
            expected = (1 - tau) * expected + tau * table_of(state.params)
        assert_close(table_of(state.target_params), expected, 0 if tau == 1 else 1e-5)


@pytest.mark.parametrize(("updates", "left"), [(0, 0.9), (10, 0.5), (20, 0.1), (30, 0.1)])
def test_learning_rate_decays_over_environment_steps(updates, left):
    config = CONFIG.replace(decay_steps=100, learning_starts=10, replay_ratio=0.25)
    state, _ = update(key(), with_tables(config).replace(updates=np.int32(updates)), BATCH, config)
    assert_close(table_of(state.params)[0] - ONLINE[0][0], -0.1 * left * GRADIENT)


@pytest.mark.parametrize("limit", [0.5, 2.0, 100.0])
def test_gradients_are_clipped_by_global_norm(limit):
    norm = np.sqrt(2 * (GRADIENT**2).sum())  # 2.15, over the kernel and the bias together
    moved, _ = first_step(CONFIG.replace(max_grad_norm=limit))
    assert_close(moved, -0.1 * GRADIENT * min(1, limit / norm))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"optimizer": "adam"}, -0.1 * np.sign(GRADIENT)),
        ({"optimizer": "rmsprop"}, -0.1 * np.sign(GRADIENT) / np.sqrt(0.1)),
        ({"optimizer": lambda rate: optax.sgd(3 * rate)}, -0.3 * GRADIENT),
        ({"optimizer": optax.sgd(0.7), "learning_rate": dqn.Config.learning_rate}, -0.7 * GRADIENT),
    ],
)
def test_optimizers(changes, expected):
    assert_close(first_step(CONFIG.replace(**changes))[0], expected)


def test_a_users_network_is_used_and_trained():
    class Gain(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x * (2 + self.param("gain", nn.initializers.zeros, ()))

    config = CONFIG.replace(network=Gain())
    state, metrics = update(key(), with_tables(config), BATCH, config)
    error = np.array([7 - 2, 8 - 4, 2.5 - 6, -2 - 2])
    assert_close(metrics.td_error, error)
    assert_close(state.params[0]["params"]["torso"]["gain"], 0.2 * np.mean(error * [1, 2, 3, 1]))


@pytest.mark.parametrize(
    ("row", "step", "greedy", "expected"),
    [
        ([1, 2, 3], 0, False, [0.3, 0.3, 0.4]),
        ([1, 2, 3], 50, False, [0.2, 0.2, 0.6]),
        ([1, 2, 3], 5_000, False, [0.1, 0.1, 0.8]),
        ([1, 2, 3], 0, True, [0, 0, 1]),
        ([3, 2, 3], 0, True, [0.5, 0, 0.5]),
        ([3, 2, 3], 100, False, [0.45, 0.1, 0.45]),
        ([0, 0, 0], 0, True, [1 / 3] * 3),
    ],
)
def test_epsilon_greedy_frequencies(row, step, greedy, expected):
    config = CONFIG.replace(epsilon_start=0.9, epsilon_end=0.3, epsilon_steps=100)
    state = with_tables(config, [[row, row]])
    action, _ = act(key(), state, np.zeros(40_000, "i4"), config, step, greedy)
    np.testing.assert_allclose(np.bincount(action, minlength=3) / 40_000, expected, rtol=0.05)


def test_update_under_vmap_and_scan_equals_one_call_at_a_time():
    rates, state = np.float32([0.05, 0.2]), with_tables(CONFIG)

    def learn(rate):
        config = CONFIG.replace(learning_rate=rate, target_period=2)
        return jax.lax.scan(lambda s, k: dqn.update(k, s, BATCH, config), state, keys(3))[0]

    together = jax.device_get(jax.jit(jax.vmap(learn))(rates))
    for i, rate in enumerate(rates):
        alone = state
        for k in keys(3):
            alone, _ = update(k, alone, BATCH, CONFIG.replace(learning_rate=rate, target_period=2))
        assert_close(jax.tree.map(lambda x, i=i: x[i], together), alone)


def test_the_meta_gradient_reaches_gamma_through_the_target():
    def learned(gamma):
        state, _ = dqn.update(key(), with_tables(CONFIG), BATCH, CONFIG.replace(gamma=gamma))
        return state.params[0]["params"]["q"]["kernel"][0, 1]

    assert_close(jax.jit(jax.grad(learned))(0.5), 0.1 * 2 * 6 / 4)


def test_init_gives_different_networks_equal_to_their_targets():
    config = CONFIG.replace(target="clipped")
    state = jax.jit(dqn.init, static_argnums=1)(key(), SPEC, config)
    assert (table_of(state.params, 0) != table_of(state.params, 1)).all()
    assert_close(state.target_params, state.params, 0)
    assert_close(pickle.loads(pickle.dumps(state)), state, 0)


@pytest.mark.parametrize("target", ["max", "double", "clipped", "two_estimators"])
def test_options_combine_and_keep_the_states_types(target):
    spec = Spec({"image": Box(0, 1, (4, 4, 1), bool), "index": Discrete(2)}, Discrete(3))
    network = jaxrl.ConvNet((2,), hidden=(3,), layer_norm=True)
    config = dqn.Config(target=target, network=network, dueling=True, decay_steps=10**4, tau=0.1)
    obs = {"image": np.ones((4, 4, 4, 1), bool), "index": BATCH.obs}
    batch = BATCH.replace(obs=obs, next_obs=obs, steps=BATCH.next_obs, weight=BATCH.reward)
    before = blank(config, spec)
    after, metrics = jax.eval_shape(dqn.update, key(), before, batch, config)
    assert after == jax.eval_shape(lambda: before)
    assert metrics.td_error.shape == (4,)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (BATCH.replace(reward=BATCH.reward[:, None]), r"batch.reward has leading shape \[4, 1\]"),
        (BATCH.replace(terminated=np.array([True])), "batch.terminated.*Give every field"),
        (BATCH.replace(weight=np.ones((4, 1))), "batch.weight"),
        (BATCH.replace(next_obs=BATCH.obs[:3]), "batch.next_obs"),
        (BATCH.replace(obs=np.ones((4, 2))), r"batch.obs must have shape \[batch\]"),
        (BATCH.replace(action=BATCH.action[:, None]), "batch.action must have shape"),
        (BATCH.replace(action=BATCH.reward), "batch.action must hold integers"),
        (BATCH.replace(action=BATCH.action + 1), "actions from 0 to 2"),
        (jax.tree.map(lambda x: x[:0], BATCH), "empty"),
        ({"obs": BATCH.obs}, "must be a jaxrl.Transition"),
    ],
)
def test_a_malformed_batch_is_refused(batch, message):
    with pytest.raises(InputError, match=message):
        dqn.update(key(), with_tables(CONFIG), batch, CONFIG)


def test_a_learner_column_is_refused_rather_than_broadcast():
    config = CONFIG.replace(target="two_estimators")
    batch = jax.tree.map(lambda x: x[:2], BATCH).replace(extras={"learner": np.int32([[0], [1]])})
    with pytest.raises(InputError, match="extras"):
        update(key(), with_tables(config), batch, config)


def test_an_unbatched_observation_is_refused():
    with pytest.raises(InputError, match=r"obs must have shape \[batch\]"):
        dqn.act(key(), with_tables(CONFIG), np.int32(0), CONFIG)
