"""REINFORCE's estimators, on a task whose every episode can be listed."""

import itertools

import jax
import numpy as np
import pytest
from by_hand import (
    LINEAR,
    RATE,
    descended,
    linear,
    log_softmax,
    pick,
    random_batch,
    random_state,
    slope,
)
from probes import assert_close, key, keys
from scipy.stats import norm

from jaxrl import Box, Discrete, InputError, Spec, Transition, reinforce

SPEC, GAMMA, EYE = Spec(Discrete(2), Discrete(2)), LINEAR["gamma"], np.eye(2)
# From state 0, each action leads to state 0, to state 1 or to the end. A second step is the last.
FIRST_MOVE = np.array([[0.3, 0.7, 0], [0.5, 0.1, 0.4]])
REWARD = np.array([[1.0, 3.0], [-2.0, 5.0]])
EPISODES = [[(0, 1)]] + [[(0, a), (s, b)] for a, s, b in itertools.product(range(2), repeat=3)]


def config_for(**changes):
    return reinforce.Config(**LINEAR, **changes)


def log_policy(params):
    return log_softmax(linear(params, EYE))


def expected_return(params):
    policy = np.exp(log_policy(params))
    last_values = (policy * REWARD).sum(1)
    return policy[0] @ (REWARD[0] + GAMMA * FIRST_MOVE[:, :2] @ last_values)


def probability(params, episode):
    move = FIRST_MOVE[episode[0][1], episode[1][0] if episode[1:] else 2]
    return move * np.exp(sum(log_policy(params)[step] for step in episode))


def as_batch(episodes, padding=np.nan):
    mask = np.array([[time < len(episode) for episode in episodes] for time in range(2)])
    obs, action = np.int32([[*episode, (1, 1)][:2] for episode in episodes]).T
    reward = np.float32(np.where(mask, REWARD[obs, action], padding))
    return Transition(obs, action, reward, obs, ~mask, ~mask, mask=mask)


def flat(tree, *leading):
    return np.concatenate([np.reshape(x, (*leading, -1)) for x in jax.tree.leaves(tree)], -1)


def to_go(episode, time):
    return sum(GAMMA**k * REWARD[step] for k, step in enumerate(episode[time:]))


def by_hand(state, episodes, config):
    """Each episode's estimate, a step at a time."""

    def weighted_scores(episode, gain):
        def total(params):
            discount = GAMMA if config.reward_to_go and config.discount_weights else 1
            return sum(discount**t * gain(t) * log_policy(params)[x] for t, x in enumerate(episode))

        return flat(slope(total, state.policy.params))

    def gain(episode, time):
        return to_go(episode, time if config.reward_to_go else 0)

    h = [weighted_scores(x, lambda t, x=x: gain(x, t)) for x in episodes]
    u = [weighted_scores(x, lambda t: 1) for x in episodes]

    def baseline(i, time):
        others = [j for j in range(len(episodes)) if j != i]
        if config.baseline == "optimal":
            return sum(u[j] @ h[j] for j in others) / sum(u[j] @ u[j] for j in others)
        if config.baseline == "value":
            return linear(state.critic.params, EYE)[episodes[i][time][0], 0]
        running = [j for j in others if not config.reward_to_go or time < len(episodes[j])]
        gains = [gain(episodes[j], time) for j in running]
        return np.mean(gains) if gains and config.baseline == "mean" else 0

    taken_off = [weighted_scores(x, lambda t, i=i: baseline(i, t)) for i, x in enumerate(episodes)]
    return np.array(h) - taken_off


@pytest.mark.parametrize("baseline", ["none", "mean", "optimal", "value"])
@pytest.mark.parametrize("reward_to_go", [False, True])
def test_each_estimator_follows_its_formula_and_is_unbiased(reward_to_go, baseline):
    config = config_for(reward_to_go=reward_to_go, baseline=baseline)
    state = random_state(reinforce, SPEC, config)
    # All batches of three: with two, a baseline's weighting of the others would not show.
    triples = list(itertools.product(EPISODES, repeat=3))
    batches = jax.tree.map(lambda *x: np.stack(x), *map(as_batch, triples))
    each = jax.jit(jax.vmap(reinforce.episode_gradients, (None, 0, None)))
    estimates = flat(jax.device_get(each(state, batches, config)), len(triples), 3)

    single = np.array([probability(state.policy.params, episode) for episode in EPISODES])
    chances = np.einsum("i,j,k->ijk", single, single, single).ravel()
    exact = flat(slope(expected_return, state.policy.params))
    assert_close(chances @ estimates.mean(1), exact)
    for index in 4, 25, 150, 520:  # with two, one and no short episodes
        assert_close(estimates[index], by_hand(state, triples[index], config), 1e-4)


def test_an_update_climbs_the_mean_estimate_and_reports_its_variance():
    config = config_for(baseline="value", discount_weights=False, critic_rate_scale=3)
    state, episodes = random_state(reinforce, SPEC, config), [EPISODES[i] for i in (0, 3, 8)]
    estimates = by_hand(state, episodes, config)

    def value_loss(params):
        values = linear(params, EYE)[:, 0]
        errors = [to_go(x, t) - values[s] for x in episodes for t, (s, _) in enumerate(x)]
        return np.mean(np.square(errors)) / 2

    update = jax.jit(reinforce.update)
    for padding in np.nan, 1e6:
        new, metrics = update(key(), state, as_batch(episodes, padding), config)
        assert_close(flat(new.policy.params), flat(state.policy.params) + RATE * estimates.mean(0))
        assert_close(new.critic.params, descended(value_loss, state.critic.params, 3 * RATE))
        assert_close(metrics.gradient_variance, estimates.var(0, ddof=1).sum(), 1e-4)
        assert_close(metrics.gradient_norm, np.linalg.norm(estimates.mean(0)), 1e-4)
        assert_close(metrics.value_loss, value_loss(state.critic.params))
        assert (new.steps, new.updates) == (5, 1)


@pytest.mark.parametrize("learn_std", [False, True])
def test_a_gaussian_policy_samples_and_scores_unclipped_actions(learn_std):
    spec = Spec(Box(-9, 9, (2,)), Box([0, -1], [4, 0], (2,)))
    centre, radius = np.array([2, -0.5]), np.array([2, 0.5])
    config = config_for(baseline="none", initial_std=0.7, learn_std=learn_std)
    state = random_state(reinforce, spec, config)
    batch = random_batch(spec, 1, 4).replace(mask=np.ones((1, 4), bool))
    assert (batch.action < spec.action.bounds[0]).any()
    assert ("log_std" in state.policy.params["params"]) == learn_std

    def gaussian(params):
        std = 0.7 * radius * np.exp(params["params"].get("log_std", 0))
        return centre + radius * linear(params, batch.obs[0]), std

    def loss(params):
        return -np.mean(batch.reward[0] * norm.logpdf(batch.action[0], *gaussian(params)).sum(1))

    new, _ = jax.jit(reinforce.update)(key(), state, batch, config)
    assert_close(new.policy.params, descended(loss, state.policy.params), 1e-4)

    act = jax.jit(jax.vmap(lambda k, x: reinforce.act(k, state, batch.obs[0], config, greedy=x)[0]))
    greedy, *sampled = np.asarray(act(keys(4_000), np.arange(4_000) == 0))
    mean, std = gaussian(state.policy.params)
    assert_close(greedy, mean)
    z = (np.array(sampled) - mean) / std
    assert np.abs(z.mean(0)).max() < 0.07 and np.abs(z.std(0) - 1).max() < 0.05


def test_a_categorical_policy_samples_its_softmax():
    config = config_for()
    state, obs = random_state(reinforce, SPEC, config, 3), np.arange(20_000, dtype="i4") % 2
    act, expected = jax.jit(reinforce.act), log_policy(state.policy.params)
    sampled, greedy = (np.asarray(act(key(), state, obs, config, 0, x)[0]) for x in (False, True))
    assert_close(sampled.reshape(-1, 2).mean(0), np.exp(expected[:, 1]), 0.015)
    assert_close(pick(expected[obs], greedy), expected[obs].max(1))


@pytest.mark.parametrize("baseline", ["mean", "optimal"])
def test_a_baseline_from_other_episodes_needs_two(baseline):
    with pytest.raises(InputError, match="needs two"):
        config_for(baseline=baseline, batch_episodes=1)
    config = config_for(baseline=baseline)
    with pytest.raises(InputError, match="needs two"):
        reinforce.episode_gradients(
            random_state(reinforce, SPEC, config), as_batch(EPISODES[:1]), config
        )
