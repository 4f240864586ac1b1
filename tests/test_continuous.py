"""SAC and TD3, with linear actors and critics, against losses written in NumPy."""

import jax
import numpy as np
import pytest
from by_hand import LINEAR, RATE, descended, linear, random_batch, random_state
from probes import assert_close, key
from scipy.stats import norm

from jaxrl import Box, Spec, sac, td3

SPEC = Spec(Box(-9, 9, (2,)), Box([0, -1], [4, 0], (2,)))
CENTRE, RADIUS = np.array([2, -0.5]), np.array([2, 0.5])
BATCH = random_batch(SPEC, 8).replace(
    weight=np.linspace(0.5, 2, 8, dtype="f4"), steps=np.arange(8, dtype="i4") % 3 + 1
)
DISCOUNT = ~BATCH.terminated * LINEAR["gamma"] ** BATCH.steps
MANY = np.tile(BATCH.obs[:1], (20_000, 1))


def q(critics, obs, unit_action):
    return np.stack([linear(params, np.c_[obs, unit_action])[:, 0] for params in critics])


def check_critics(state, new, metrics, target):
    def errors(critics):
        return target - q(critics, BATCH.obs, (BATCH.action - CENTRE) / RADIUS)

    def loss(critics):
        return np.mean(BATCH.weight * errors(critics) ** 2)

    old = state.critics.online.params
    assert_close((metrics.loss, metrics.td_error), (loss(old), errors(old).mean(0)), 1e-4)
    assert_close(new.critics.online.params, descended(loss, old), 1e-4)


def tracked(target, online):
    return jax.tree.map(lambda old, new: 0.75 * old + 0.25 * np.asarray(new), target, online)


def squashed(params, obs, noise):
    """Actions in [-1, 1] and their log-densities, by the change of variables."""
    mean, log_std = np.split(linear(params, obs), 2, -1)
    action = np.tanh(mean + np.exp(log_std) * noise)
    return action, (norm.logpdf(noise) - log_std - np.log(1 - action**2)).sum(-1)


@pytest.mark.parametrize(("target_entropy", "direction"), [(-5.0, -1), (1.0, 1)])
def test_a_sac_update(monkeypatch, target_entropy, direction):
    noise = np.float32(np.random.default_rng(1).normal(size=(8, 2)))
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: noise)
    config = sac.Config(**LINEAR, tau=0.25, target_entropy=target_entropy)
    state = random_state(sac, SPEC, config)
    alpha, policy = np.exp(state.log_temperature.params), state.policy.params
    new, metrics = jax.device_get(sac_update(key(), state, BATCH, config))

    action, log_prob = squashed(policy, BATCH.next_obs, noise)
    next_q = q(state.critics.target, BATCH.next_obs, action)
    assert len(set(next_q.argmin(0)[~BATCH.terminated])) == 2
    check_critics(state, new, metrics, BATCH.reward + DISCOUNT * (next_q.min(0) - alpha * log_prob))
    assert_close(new.critics.target, tracked(state.critics.target, new.critics.online.params))

    def policy_loss(params):
        action, log_prob = squashed(params, BATCH.obs, noise)
        value = q(new.critics.online.params, BATCH.obs, action).min(0)
        return np.mean(BATCH.weight * (alpha * log_prob - value))

    assert_close(new.policy.params, descended(policy_loss, policy), 1e-4)
    entropy = -squashed(policy, BATCH.obs, noise)[1].mean()
    assert_close(metrics[3:6], (policy_loss(policy), entropy, alpha), 1e-4)
    change = new.log_temperature.params - state.log_temperature.params
    assert_close(change, RATE * (2 * target_entropy - entropy), 1e-4)
    assert np.sign(change) == direction


@jax.jit
def sac_update(*arguments):
    """Its own program, which keeps the test's fixed noise from other callers of `sac.update`."""
    return sac.update(*arguments)


def test_sacs_log_probability_stays_right_where_tanh_saturates():
    config = sac.Config(**LINEAR)
    params = jax.tree.map(np.zeros_like, random_state(sac, SPEC, config).policy.params)
    params["params"]["out"]["bias"][:] = 30, -30, 0, 50  # the last log_std is clipped to 2
    sample = jax.jit(lambda k: sac.sample(k, params, SPEC, MANY[:1], config, greedy=True))
    action, log_prob = sample(key())
    assert_close(action, np.array([[4, -1]]))
    assert_close(log_prob, np.array([-np.log(2 * np.pi) - 2 + 2 * (60 - np.log(4))]))


@pytest.mark.parametrize("algorithm", [sac, td3])
def test_actions_are_uniform_during_warm_up_and_then_the_policys(algorithm):
    config = algorithm.Config(**LINEAR, learning_starts=10)
    state = random_state(algorithm, SPEC, config)
    outputs = linear(state.policy.params, MANY[0])

    def unit_actions(step, greedy):
        actions, _ = jax.jit(algorithm.act)(key(), state, MANY, config, step, greedy)
        return (np.float64(actions) - CENTRE) / RADIUS

    levels = np.array([0.1, 0.3, 0.5, 0.9])
    uniform, sampled = (np.quantile(unit_actions(x, False), levels, axis=0) for x in (9, 10))
    assert_close(uniform, np.c_[levels, levels] * 2 - 1, 0.025)
    z = norm.ppf(levels)[:, None]
    if algorithm is sac:
        assert_close(sampled, np.tanh(outputs[:2] + np.exp(outputs[2:]) * z), 0.03)
    else:
        assert_close(sampled, np.clip(np.tanh(outputs) + config.exploration_std * z, -1, 1), 0.01)
    assert_close(unit_actions(0, True)[0], np.tanh(outputs[:2]))


def test_td3_updates_its_critics_every_time_and_the_rest_after_a_delay():
    config = td3.Config(**LINEAR, tau=0.25, smoothing_std=0, policy_delay=3)
    state = random_state(td3, SPEC, config)
    for count in range(1, 7):
        new, metrics = jax.device_get(jax.jit(td3.update)(key(), state, BATCH, config))
        action = np.tanh(linear(state.target_policy, BATCH.next_obs))
        next_q = q(state.critics.target, BATCH.next_obs, action)
        check_critics(state, new, metrics, BATCH.reward + DISCOUNT * next_q.min(0))

        def policy_loss(params, critics=new.critics.online.params):
            action = np.tanh(linear(params, BATCH.obs))
            return -np.mean(BATCH.weight * q(critics, BATCH.obs, action)[0])

        expected = state.policy.params, state.target_policy, state.critics.target
        if count % 3 == 0:
            policy = descended(policy_loss, state.policy.params)
            expected = policy, *tracked(expected[1:], (policy, new.critics.online.params))
        assert_close((new.policy.params, new.target_policy, new.critics.target), expected, 1e-4)
        state = new


def test_td3_clips_its_smoothing_noise_and_then_the_action():
    config = td3.Config(**LINEAR, smoothing_std=0.4, smoothing_clip=0.3).replace(gamma=1)
    state = jax.tree.map(np.zeros_like, random_state(td3, SPEC, config))
    state.target_policy["params"]["out"]["bias"][0] = np.arctanh(0.8)
    for critic in state.critics.target:  # the value is the first action
        critic["params"]["out"]["kernel"][2] = 1
    batch = random_batch(SPEC, 20_000)
    target = jax.jit(td3.td_target)(key(), state, batch, config)
    action = (np.asarray(target) - batch.reward)[~batch.terminated]
    assert_close((action.min(), action.max()), (0.5, 1))
    shares = np.mean(action < 0.5001), np.mean(action > 0.9999)
    assert_close(shares, (norm.cdf(-0.3 / 0.4), norm.cdf(-0.2 / 0.4)), 0.01)


def test_a_delayed_sac_actor_moves_with_its_temperature_and_the_critics_every_time():
    config = sac.Config(**LINEAR, policy_delay=3)
    state, moved = random_state(sac, SPEC, config), []
    for _ in range(5):
        new, _ = jax.device_get(jax.jit(sac.update)(key(), state, BATCH, config))
        parts = [(x.policy, x.log_temperature, x.critics.target) for x in (state, new)]
        pairs = zip(*([jax.tree.leaves(part)[0] for part in x] for x in parts), strict=True)
        moved.append([not np.array_equal(*pair) for pair in pairs])
        state = new
    assert moved == [[due, due, True] for due in (True, False, False, True, False)]


def test_weight_decay_shrinks_matrices_apart_from_the_gradient_and_spares_biases():
    plain = td3.Config(**LINEAR)
    state = random_state(td3, SPEC, plain)
    old, without, decayed = (
        jax.device_get(x.critics.online.params[0]["params"]["out"])
        for x in (
            state,
            jax.jit(td3.update)(key(), state, BATCH, plain)[0],
            jax.jit(td3.update)(key(), state, BATCH, plain.replace(weight_decay=0.3))[0],
        )
    )
    assert_close(decayed["kernel"], without["kernel"] - RATE * 0.3 * old["kernel"])
    assert_close(decayed["bias"], without["bias"])


def test_a_categorical_target_is_the_projected_distribution_of_the_critic_with_the_lower_mean():
    config = td3.Config(**LINEAR, head="c51", atoms=5, value_min=-2, value_max=2).replace(gamma=0.5)
    state = jax.tree.map(np.zeros_like, random_state(td3, SPEC, config))
    hopeful, lower = [0.3, 0.05, 0.05, 0.1, 0.5], [0.1, 0.4, 0.3, 0.1, 0.1]
    for critic, chances in zip(state.critics.target, (hopeful, lower), strict=True):
        critic["params"]["out"]["bias"][:] = np.log(chances)
    batch = random_batch(SPEC, 2).replace(
        reward=np.float32([1, -0.75]), terminated=np.array([False, True])
    )
    target = np.exp(jax.jit(td3.td_target)(key(), state, batch, config))
    # The atoms move to 0, 0.5, 1, 1.5 and 2, or all to -0.75.
    assert_close(target.T, np.array([[0, 0, 0.3, 0.55, 0.15], [0, 0.75, 0.25, 0, 0]]))


@pytest.mark.parametrize("algorithm", [sac, td3])
def test_a_fitted_range_holds_a_reward_that_recurs_for_ever(algorithm):
    config = algorithm.Config(**LINEAR, head="c51").replace(gamma=0.75)
    batch = random_batch(SPEC, 2).replace(
        reward=np.float32([-3, 10]), terminated=np.array([False, True])
    )
    state = jax.jit(lambda: algorithm.init(key(), SPEC, config))()
    bound = jax.jit(algorithm.update)(key(), state, batch, config)[0].critics.bound
    bonus = 2 if algorithm is sac else 0  # α is 1, and each of two actions has an entropy of -1
    assert_close(bound, (3 + bonus) / 0.25)
