"""Distributional heads, noisy layers and prioritized replay."""

import dataclasses
import itertools

import flax.linen as nn
import jax
import numpy as np
import pytest
from by_hand import (
    LINEAR,
    descended,
    linear,
    log_softmax,
    random_batch,
    random_state,
    slope,
)
from probes import assert_close, key, keys, two_steps

import jaxrl
from jaxrl import Box, Discrete, Spec, dqn, replay
from jaxrl.networks import noisy
from jaxrl.replay import sum_tree

SPEC = Spec(Box(-9, 9, (2,)), Discrete(3))
BATCH = random_batch(SPEC, 8).replace(
    weight=np.linspace(0.5, 2, 8, dtype="f4"), steps=np.arange(8, dtype="i4") % 3 + 1
)
DISCOUNT, ROWS = ~BATCH.terminated * LINEAR["gamma"] ** BATCH.steps, np.arange(8)
SUPPORT = np.linspace(-1, 2, 4)


def projected(probabilities, reward, discount):
    """Algorithm 1 of Bellemare et al., with the case of landing on an atom."""
    result = np.zeros(4)
    for probability, atom in zip(probabilities, SUPPORT, strict=True):
        position = np.clip(reward + discount * atom, -1, 2) + 1
        below = min(int(position), 2)
        result[below : below + 2] += probability * np.array(
            [below + 1 - position, position - below]
        )
    return result


def quantile_loss(quantiles, targets):
    total = 0
    for (i, quantile), target in itertools.product(enumerate(quantiles), targets):
        error = target - quantile
        huber = error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5
        total += abs((2 * i + 1) / 8 - (error < 0)) * huber / 4
    return total


@pytest.mark.parametrize("loss", ["huber", "mse"])
def test_quantiles_of_a_skewed_return_have_its_mean(loss):
    head = dqn.q_head(dqn.Config(head="quantile", atoms=10, loss=loss))
    target = np.float32([0] * 9 + [1_000])
    slope = jax.grad(lambda x: head.penalty(x, target))
    best = jax.lax.fori_loop(0, 20_000, lambda _, x: x - 20 * slope(x), np.zeros(10, "f4"))
    assert head.mean(best) == pytest.approx(100, abs=3)  # its expectiles have a mean of 180


def test_the_c51_projection():
    head = dqn.q_head(dqn.Config(head="c51", atoms=4, value_min=-1, value_max=2))
    logits = np.log(np.float32([0.1, 0.2, 0.3, 0.4]))[:, None].repeat(5, 1)
    reward, discount = np.float32([0, 0.25, 1, -7, 0]), np.float32([1, 0, 1, 1, 0.5])
    expected = [
        [0.1, 0.2, 0.3, 0.4],  # every atom lands on itself
        [0, 0.75, 0.25, 0],  # a terminal reward between two atoms
        [0, 0.1, 0.2, 0.7],  # clipped above
        [1, 0, 0, 0],  # clipped below
        [0.05, 0.4, 0.55, 0],
    ]
    assert_close(np.exp(jax.jit(head.backup)(logits, reward, discount)).T, np.array(expected))


@pytest.mark.parametrize(
    ("head", "target"),
    [("c51", "double"), ("c51", "clipped"), ("quantile", "max"), ("quantile", "two_estimators")],
)
def test_a_distributional_dueling_update(head, target):
    ends = {"value_min": -1, "value_max": 2}
    config = dqn.Config(**LINEAR, **ends, head=head, target=target, atoms=4, dueling=True)
    state = random_state(dqn, SPEC, config)

    def atoms(params, obs):
        """`[batch, actions, atoms]`: probabilities for c51, and returns for quantile."""
        advantage = linear(params, obs, "q").reshape(8, 4, 3).swapaxes(1, 2)
        x = linear(params, obs, "value")[:, None] + advantage - advantage.mean(1, keepdims=True)
        return np.exp(log_softmax(x)) if head == "c51" else x

    def mean(x):
        return x @ SUPPORT if head == "c51" else x.mean(-1)

    online, frozen = (
        np.array([atoms(x, BATCH.next_obs) for x in nets])
        for nets in (state.params, state.target_params)
    )
    choices = mean(frozen if target == "max" else online).argmax(-1)
    judges = frozen[::-1] if target == "two_estimators" else frozen
    after = np.array([judge[ROWS, choice] for judge, choice in zip(judges, choices, strict=True)])
    if target == "clipped":
        after[:] = after[mean(after).argmin(0), ROWS]
    shares = [ROWS % 2 == 0, ROWS % 2 == 1] if target == "two_estimators" else 1 / len(after)

    def penalty(predicted, following, reward, discount):
        if head == "quantile":
            return quantile_loss(predicted, reward + discount * following)
        wanted = projected(following, reward, discount)
        return wanted @ np.log(np.maximum(wanted, 1e-30) / predicted)

    def penalties(networks):
        taken = [atoms(params, BATCH.obs)[ROWS, BATCH.action] for params in networks]
        each = [[*map(penalty, *x, BATCH.reward, DISCOUNT)] for x in zip(taken, after, strict=True)]
        return (np.array(each) * shares).sum(0)

    def loss(networks):
        return np.mean(BATCH.weight * penalties(networks))

    new, metrics = jax.jit(dqn.update)(key(), state, BATCH, config)
    assert_close((metrics.loss, metrics.priority), (loss(state.params), penalties(state.params)))
    assert_close(new.params, descended(loss, state.params))
    values = jax.jit(dqn.q_values)(state, BATCH.next_obs, config)
    assert_close(values, mean(online).mean(0))


@pytest.mark.parametrize("target", ["max", "double", "clipped", "two_estimators"])
@pytest.mark.parametrize("head", ["scalar", "c51", "quantile"])
def test_all_options_combine_with_every_head_and_target(head, target):
    options = {"dueling": True, "noisy": True, "atoms": 5}
    config = dqn.Config(**LINEAR, **options, head=head, target=target)
    state = random_state(dqn, SPEC, config)

    def act_and_learn(state):
        action, extras = dqn.act(key(), state, BATCH.obs, config)
        return dqn.update(key(), state, BATCH.replace(action=action, extras=extras), config)

    new, metrics = jax.eval_shape(act_and_learn, state)
    assert jax.tree.map(np.shape, new) == jax.tree.map(np.shape, state)
    assert [x.shape for x in metrics] == [(), (), (8,), (8,), ()]


def test_dense_layers_get_noise_scales_and_convolutions_do_not():
    spec = Spec(Box(0, 1, (4, 4, 1)), Discrete(3))

    def scales(network):
        config = dqn.Config(network=network, noisy=True)
        found = jax.jit(lambda: dqn.init(key(), spec, config))().params[0][noisy.NOISE_SCALES]
        return sorted((x.shape, np.unique(x).item()) for x in jax.tree.leaves(found))

    ours = [((3,), 0.25), ((4,), 0.125), ((4, 3), 0.25), ((16, 4), 0.125)]
    assert scales(jaxrl.ConvNet((4,), 3, (4,))) == ours
    assert scales(nn.Conv(1, (3, 3))) == [((3,), 0.125), ((16, 3), 0.125)]


NOISY = dqn.Config(**LINEAR, noisy=True, loss="mse", epsilon_start=0, epsilon_end=0)


def test_noise_is_factorised_gaussian():
    params = random_state(dqn, SPEC, NOISY).params[0]
    drawn = jax.jit(jax.vmap(noisy.perturbed, (0, None)))(keys(10_000), params)["params"]["q"]
    mean, scale = params["params"]["q"], params[noisy.NOISE_SCALES]["q"]
    kernel, bias = ((np.float64(drawn[x]) - mean[x]) / scale[x] for x in ("kernel", "bias"))
    inputs = (kernel @ bias[..., None])[..., 0] / (bias**2).sum(1, keepdims=True)
    assert_close(kernel, inputs[..., None] * bias[:, None], 1e-3)
    factors = np.c_[inputs, bias]
    normal = factors * np.abs(factors)  # undoes sign(x) * sqrt(|x|)
    assert_close((normal.mean(0), np.cov(normal.T)), (np.zeros(5), np.eye(5)), 0.05)


def test_noise_explores_unless_acting_is_greedy():
    state = random_state(dqn, SPEC, NOISY)
    act = jax.jit(
        jax.vmap(lambda k, x: dqn.act(k, state, BATCH.obs, NOISY, greedy=x)[0], (0, None))
    )
    best = linear(state.params[0], BATCH.obs, "q").argmax(1)
    assert (np.asarray(act(keys(100), True)) == best).all()
    assert 0.1 < np.mean(np.asarray(act(keys(100), False)) != best) < 0.7


def test_a_noisy_update_learns_the_scales_and_perturbs_the_target_too(monkeypatch):
    normal = np.float32([4, -1, 0.25, -9, 1])
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: normal)
    state = random_state(dqn, SPEC, NOISY)

    def q(params, obs):
        mean, scale = params["params"]["q"], params[noisy.NOISE_SCALES]["q"]
        kernel = mean["kernel"] + scale["kernel"] * np.outer([2, -1], [0.5, -3, 1])
        return obs @ kernel + mean["bias"] + scale["bias"] * [0.5, -3, 1]

    choice = q(state.params[0], BATCH.next_obs).argmax(1)
    target = BATCH.reward + DISCOUNT * q(state.target_params[0], BATCH.next_obs)[ROWS, choice]

    def loss(params):
        return np.mean(BATCH.weight * (target - q(params, BATCH.obs)[ROWS, BATCH.action]) ** 2)

    new, _ = jax.jit(lambda k: dqn.update(k, state, BATCH, NOISY))(key())
    assert slope(loss, state.params[0])[noisy.NOISE_SCALES]["q"]["kernel"].any()
    assert_close(new.params[0], descended(loss, state.params[0]), 1e-4)


@pytest.mark.parametrize(("capacity", "rows"), [(12, 4), (600, 140)])  # one level, and three
def test_sampling_follows_priorities_and_weights_undo_them(capacity, rows):
    count, draws = 2 * rows, 100_000
    steps = random_batch(SPEC, rows, 2).replace(reward=np.arange(count, dtype="f4").reshape(-1, 2))
    error = np.float32(np.random.default_rng(0).normal(0, 3, count - 2))

    @jax.jit
    def draw(key):
        ring = replay.init(SPEC, capacity, 2, prioritized=True)
        ring = replay.extend(ring, jax.tree.map(lambda x: x[:-1], steps))
        ring = replay.set_priorities(ring, np.arange(count - 2), error, 0.7)
        ring = replay.set_priorities(ring, np.arange(2), np.full(2, 1e3), 0.7, where=False)
        ring = replay.add(ring, jax.tree.map(lambda x: x[-1], steps))
        return replay.sample_by_priority(key, ring, draws, 0.6)

    batch, index = jax.device_get(draw(key()))
    priority = (np.abs(error) + 1e-6) ** 0.7
    priority = np.r_[priority, [priority.max()] * 2]  # new transitions get the highest so far
    chance = priority / priority.sum()
    assert index.max() < count and (batch.reward == index).all()
    # Each draw has its own share of the total, so counts are almost exact.
    assert np.abs(np.bincount(index, minlength=count) - draws * chance).max() < 3
    weight = (count * chance[index]) ** -0.6
    assert_close(batch.weight, weight / weight.max())


def test_the_ends_of_the_range_never_find_an_empty_slot():
    index, weights = np.int32([17, 300, 301, 4_100]), np.float32([0.1, 1e6, 1e-6, 0.3])
    fractions = np.float32([0, 0.5, 1 - 2**-24, 1])
    find = jax.jit(
        lambda x: sum_tree.find(sum_tree.assign(sum_tree.init(5_000), index, weights), x)[0]
    )
    found = find(fractions).tolist()
    assert found[:2] == [17, 300] and set(found) <= set(index.tolist())


def test_the_loop_writes_errors_back_as_priorities_and_anneals_the_weights():
    def update(key, state, batch, config):
        state, metrics = dqn.update(key, state, batch, config)
        return state, {"priority": metrics.priority, "least_weight": batch.weight.min()}

    sizes = {"num_envs": 2, "batch_size": 32, "buffer_size": 64, "learning_starts": 16}
    config = dqn.Config(**LINEAR, **sizes, prioritized=True, replay_ratio=0.5).replace(
        learning_rate=0, priority_exponent=0.5, importance_start=0.2, importance_steps=100
    )
    setup = jaxrl.make_train(two_steps(first=4, second=-9), config, steps=100).setup
    spy = dataclasses.replace(setup.algorithm, update=update)
    run = jaxrl.Run(setup.replace(algorithm=spy), 100)
    state = jax.tree.map(np.zeros_like, random_state(dqn, setup.task.spec, config))

    @jax.jit
    def train(key):
        return jax.lax.scan(lambda x, _: run.advance(x, 1), run.init(key, state), length=20)

    carry, metrics = jax.device_get(train(key()))
    # All values are 0, so errors are rewards. The oldest rows have surely been replayed.
    assert_close(carry.memory.priorities[-1][:16], np.tile([2, 2, 3, 3], 4))
    assert not carry.memory.priorities[-1][56:].any()
    beta = 0.2 + 0.8 * np.arange(16, 56, 2) / 100
    assert_close(metrics["least_weight"][5:], (2 / 3) ** beta[5:])
