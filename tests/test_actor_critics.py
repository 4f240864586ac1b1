"""A2C, the Q actor-critic and PPO, against losses written in NumPy."""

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
)
from probes import Clock, ClockParams, assert_close, key, keys

import jaxrl
from jaxrl import Box, Discrete, InputError, Spec, Transition, a2c, ppo, q_actor_critic
from jaxrl.algorithms.parts import minibatches
from jaxrl.networks import normalization
from jaxrl.rules import distributions, returns

SPEC, GAMMA = Spec(Box(-9, 9, (2,)), Discrete(3)), LINEAR["gamma"]
BATCH = random_batch(SPEC, 4, 3).replace(weight=np.linspace(0.5, 2, 12, dtype="f4").reshape(4, 3))
# A time limit and a termination that have steps both before and after them.
BATCH.truncated[1, 1] = BATCH.terminated[2, 2] = True
GOES_ON = ~(BATCH.terminated | BATCH.truncated)[:-1]
BATCH.next_obs[:-1][GOES_ON] = BATCH.obs[1:][GOES_ON]


def gae(batch, values, next_values, trace):
    """Schulman's sum of TD errors, which the library does not compute this way."""
    errors = batch.reward + GAMMA * ~batch.terminated * next_values - values
    for time in reversed(range(len(errors) - 1)):
        errors[time] += GAMMA * trace * GOES_ON[time] * errors[time + 1]
    return errors


def advantages(state, trace, batch=BATCH):
    """The advantages, and the critic's loss on the targets that they give."""
    values, after = (linear(state.critic.params, x)[..., 0] for x in (batch.obs, batch.next_obs))
    advantage = gae(batch, values, after, trace)

    def value_loss(params):
        error = advantage + values - linear(params, batch.obs)[..., 0]
        return np.mean(batch.weight * error**2) / 2

    return advantage, value_loss


def log_prob(params, batch=BATCH):
    return pick(log_softmax(linear(params, batch.obs)), batch.action)


def entropy(params):
    logs = log_softmax(linear(params, BATCH.obs))
    return -(np.exp(logs) * logs).sum(-1).mean()


def test_lambda_returns_bootstrap_at_a_time_limit_and_stop_at_either_end():
    terminated, truncated = (np.arange(6)[:, None] == time for time in (3, 1))
    rollout = Transition(None, None, np.ones((6, 1), "f4"), None, terminated, truncated)
    next_value = np.float32([4, 8, 12, 16, 20, 24])[:, None]
    targets = jax.jit(returns.lambda_returns)(
        rollout.reward, rollout.discount(0.5), next_value, rollout.done, 0.5
    )
    assert_close(np.ravel(targets), np.array([3.25, 5, 4.25, 1, 9.25, 13]))


@pytest.mark.parametrize("trace", [0.0, 0.6, 1.0])
def test_a2c_steps_down_its_losses(trace):
    config = a2c.Config(**LINEAR, gae_lambda=trace, entropy_weight=0.3, critic_rate_scale=2)
    state = random_state(a2c, SPEC, config)
    advantage, value_loss = advantages(state, trace)

    def policy_loss(params):
        return -np.mean(BATCH.weight * advantage * log_prob(params))

    new, metrics = jax.jit(a2c.update)(key(), state, BATCH, config)
    policy, critic = state.policy.params, state.critic.params
    assert_close(new.policy.params, descended(lambda x: policy_loss(x) - 0.3 * entropy(x), policy))
    assert_close(new.critic.params, descended(value_loss, critic, 2 * RATE))
    assert_close(metrics[:3], (policy_loss(policy), value_loss(critic), entropy(policy)))
    assert (new.steps, new.updates) == (12, 1)


def test_a_gaussians_entropy_sums_over_its_dimensions():
    gaussian = distributions.Gaussian(np.zeros((3, 2), "f4"), np.log(np.float32([1, 2])))
    expected = np.log(2 * np.pi * np.e) + np.log(2)
    assert_close(jax.jit(distributions.Gaussian.entropy)(gaussian), np.full(3, expected))


def test_the_q_actor_critic_weights_by_q_and_learns_it_by_sarsa():
    config = q_actor_critic.Config(**LINEAR, entropy_weight=0.3, critic_rate_scale=2)
    state = random_state(q_actor_critic, SPEC, config)
    policy, critic = state.policy.params, state.critic.params
    # At a time limit the policy stands in for next_action. Here it can only choose action 2.
    policy["params"]["out"]["kernel"][0] = [0, 0, 1]
    batch = BATCH.replace(next_action=BATCH.action[::-1] % 2, next_obs=BATCH.next_obs.copy())
    batch.next_obs[batch.truncated, 0] = 30
    q = pick(linear(critic, batch.obs), batch.action)
    next_q = pick(linear(critic, batch.next_obs), np.where(batch.truncated, 2, batch.next_action))

    def policy_loss(params):
        return -np.mean(batch.weight * q * log_prob(params)) - 0.3 * entropy(params)

    for trace in 0.0, 0.7:
        target = batch.reward + GAMMA * ~batch.terminated * next_q
        for time in 2, 1, 0:
            target[time] += GAMMA * trace * GOES_ON[time] * (target[time + 1] - next_q[time])

        def value_loss(params, target=target):
            error = target - pick(linear(params, batch.obs), batch.action)
            return np.mean(batch.weight * error**2) / 2

        update = jax.jit(q_actor_critic.update)
        new, _ = update(key(), state, batch, config.replace(td_lambda=trace))
        assert_close(new.policy.params, descended(policy_loss, policy))
        assert_close(new.critic.params, descended(value_loss, critic, 2 * RATE))


def test_the_q_actor_critic_values_an_action_beyond_its_bounds_as_the_bound():
    spec, config = Spec(SPEC.obs, Box(0, 4, (1,))), q_actor_critic.Config(**LINEAR)
    params, obs = random_state(q_actor_critic, spec, config).critic.params, BATCH.obs[0]
    q = jax.jit(q_actor_critic.action_values, static_argnums=1)(
        params, spec, obs, np.float32([[-3], [3], [9]]), config
    )
    assert_close(q, linear(params, np.c_[obs, [-1, 0.5, 1]])[:, 0])


def test_ppo_clips_on_both_sides_and_keeps_its_targets_through_the_epochs():
    config = ppo.Config(**LINEAR, epochs=2, minibatches=1, gae_lambda=0.6, entropy_weight=0.3)
    config = config.replace(normalize_obs=True)  # which changes nothing until it has seen data
    state = random_state(ppo, SPEC, config)
    state = state.replace(normalizer=normalization.normalizer(BATCH.obs[0], config))
    advantage, value_loss = advantages(state, 0.6)
    advantage = (advantage - advantage.mean()) / advantage.std()
    # Each sign of the advantage meets ratios below, above and within the range.
    ratio = np.resize([0.5, 1.6, 1.1], 12)[advantage.argsort(None).argsort()].reshape(4, 3)
    assert len(set(zip(ratio.flat, advantage.ravel() > 0, strict=True))) == 6
    old = np.float32(log_prob(state.policy.params) - np.log(ratio))

    def policy_loss(params):
        ratio = np.exp(log_prob(params) - old)
        bounded = np.where(advantage > 0, np.minimum(ratio, 1.2), np.maximum(ratio, 0.8))
        return -np.mean(BATCH.weight * bounded * advantage) - 0.3 * entropy(params)

    new, _ = jax.jit(ppo.update)(key(), state, BATCH.replace(extras={"log_prob": old}), config)
    for name, loss in ("policy", policy_loss), ("critic", value_loss):
        expected = descended(loss, descended(loss, getattr(state, name).params))
        assert_close(getattr(new, name).params, expected)
    assert (new.steps, new.updates) == (12, 2)
    assert_close(new.normalizer.obs[0].mean, BATCH.obs.mean((0, 1)))
    with pytest.raises(InputError, match="log_prob"):
        jax.eval_shape(ppo.update, key(), state, BATCH, config)


def test_each_epoch_shuffles_anew_and_uses_every_sample_once():
    config = ppo.Config(epochs=2, minibatches=3, num_envs=3)

    def learn(seen, rows):
        return jax.numpy.concatenate([seen[4:], rows]), rows.sum()

    run = jax.jit(lambda k: minibatches.run_epochs(k, learn, np.zeros(24), np.arange(12.0), config))
    seen, mean_sum = jax.device_get(run(key()))
    first, second = seen.reshape(2, 12).tolist()
    assert sorted(first) == sorted(second) == [*range(12)] and first != second
    assert mean_sum == pytest.approx(22)
    with pytest.raises(InputError, match="must divide"):
        config.replace(minibatches=5)


def test_normalizers_track_all_observations_and_discounted_returns():
    config = a2c.Config(**LINEAR, num_envs=3, normalize_obs=True, normalize_rewards=True)
    state = random_state(a2c, SPEC, config)
    state = state.replace(normalizer=normalization.normalizer(BATCH.obs[0], config))
    second = BATCH.replace(
        obs=3 * BATCH.obs + 2, next_obs=3 * BATCH.next_obs + 2, reward=5 * BATCH.reward + 1
    )
    update = jax.jit(a2c.update)
    before, _ = jax.device_get(update(key(), state, BATCH, config))
    after, _ = jax.device_get(update(key(), before, second, config))

    running, seen = np.zeros(3), []
    for batch in BATCH, second:
        for reward, done in zip(batch.reward, batch.terminated | batch.truncated, strict=True):
            seen.append(GAMMA * running + reward)
            running = seen[-1] * ~done
    all_obs, (moments,) = np.concatenate([BATCH.obs, second.obs]), after.normalizer.obs
    assert_close(moments[:2], (all_obs.mean((0, 1)), all_obs.var((0, 1))))
    assert_close(after.normalizer.reward_scale, np.std(seen))

    def standardized(obs, by=BATCH.obs):
        return np.clip((obs - by.mean((0, 1))) / by.std((0, 1)), -10, 10)

    # The update sees observations as the policy did when it acted.
    scaled = second.replace(
        obs=standardized(second.obs),
        next_obs=standardized(second.next_obs),
        reward=second.reward / np.std(seen),
    )
    _, value_loss = advantages(before, config.gae_lambda, scaled)
    assert_close(after.critic.params, descended(value_loss, before.critic.params), 1e-4)
    # Predictions come back in the environment's rewards. The last observation is clipped.
    obs = np.float32([[1, 2], [500, -500]])
    expected = linear(after.critic.params, standardized(obs, all_obs))[:, 0] * np.std(seen)
    assert_close(jax.jit(a2c.value)(after, obs, config), expected, 1e-4)


def test_ppo_acts_with_the_normalizer_of_its_state_and_reports_log_probabilities():
    config = ppo.Config(**LINEAR, normalize_obs=True)
    state = random_state(ppo, SPEC, config)
    moments = normalization.Moments(np.float32([1, -2]), np.float32([4, 0.25]), np.float32(9))
    state, obs = state.replace(normalizer=state.normalizer._replace(obs=[moments])), BATCH.obs[0]
    action, extras = jax.device_get(jax.jit(ppo.act)(key(), state, obs, config))
    logs = log_softmax(linear(state.policy.params, (obs - [1, -2]) / [2, 0.5]))
    assert_close(extras["log_prob"], pick(logs, action))


def test_an_extracted_policy_uses_the_runs_normalizer():
    config = a2c.Config(**LINEAR, num_envs=2, rollout_length=5, normalize_obs=True)
    env = Clock(), ClockParams(max_steps_in_episode=5)
    result = jaxrl.train(env, config, 40, eval_episodes=0, progress=False)
    state, obs = jax.device_get(result.state(0)), np.float32([4])
    assert_close(state.normalizer.obs[0][:2], (np.array([2.0]), np.array([2.0])))
    actions = jax.jit(jax.vmap(result.policy(0), (0, None)))(keys(10_000), obs)
    right, raw = (np.exp(log_softmax(linear(state.policy.params, x))) for x in ([2**0.5], obs))
    assert np.abs(right - raw).max() > 0.06
    assert np.abs(np.bincount(actions, minlength=3) / 10_000 - right).max() < 0.02
