"""Learned models, and planning with them."""

import jax
import numpy as np
import pytest
from by_hand import LINEAR, RATE, descended, linear, pick, random_batch, random_state
from probes import assert_close, key, keys
from scipy.special import expit

import jaxrl
from jaxrl import Box, Discrete, InputError, Spec, Transition, dyna, dyna_q
from jaxrl.algorithms.parts import tabular_model
from jaxrl.algorithms.parts.tabular_model import Imagined
from jaxrl.networks.normalization import Moments

SPEC = Spec(Discrete(5), Discrete(3))


def columns(steps):
    """Steps of `(state, action, reward, next state, terminated)`, as arrays."""
    return [np.array(x, t) for x, t in zip(np.transpose(steps), "iifi?", strict=True)]


def imagined(steps, slots, forget=False, offered=None, models=1):
    """20,000 samples from models that have each seen `steps`."""

    def one(key):
        def observe(model, x):
            return tabular_model.observe(x[0], model, x[1], forget), None

        sample_key, *_ = all_keys = jax.random.split(key, 1 + len(steps))
        real = all_keys[1:], Imagined(*columns(steps))
        model, _ = jax.lax.scan(observe, tabular_model.init(5, 3, slots), real)
        return tabular_model.sample(sample_key, model, 20_000 // models, offered)

    return np.stack([np.ravel(x) for x in jax.jit(jax.vmap(one))(keys(models))[:5]], 1)


def assert_shares(samples, expected):
    outcomes, counts = np.unique(samples.round(4), axis=0, return_counts=True)
    found = dict(zip(map(tuple, outcomes.tolist()), counts / len(samples), strict=True))
    assert found == pytest.approx(expected, abs=0.015)


# State 3's first action has three outcomes, two of which differ only in termination.
STEPS = [(3, 0, 1, 1, 0), (3, 0, 7, 1, 1), (1, 1, 4, 0, 1), (3, 0, 3, 1, 0), (3, 2, 5, 3, 0)]
STEPS += [(3, 0, -1, 2, 0)]


def test_the_model_samples_seen_states_tried_actions_and_outcomes_by_their_counts():
    rare = {(3, 0, 2, 1, 0): 1 / 8, (3, 0, 7, 1, 1): 1 / 16, (3, 0, -1, 2, 0): 1 / 16}
    assert_shares(imagined(STEPS, 4), {(1, 1, 4, 0, 1): 1 / 2, (3, 2, 5, 3, 0): 1 / 4} | rare)


def test_a_last_outcome_model_forgets_and_imagines_untried_actions_as_staying_put():
    offered = jax.numpy.array([[True] * 3, [True, True, False]] + [[True] * 3] * 3)
    in_one = dict.fromkeys([(1, 0, 0, 1, 0), (1, 1, 4, 0, 1)], 1 / 4)
    in_three = dict.fromkeys([(3, 0, -1, 2, 0), (3, 1, 0, 3, 0), (3, 2, 5, 3, 0)], 1 / 6)
    assert_shares(imagined(STEPS, 1, True, offered), in_one | in_three)


def test_outcomes_beyond_the_slots_keep_their_frequencies_on_average():
    steps = [(0, 0, 0, after, 0) for after in (1, 1, 1, 2, 3, 1, 4, 2, 3, 3)]
    expected = {(0, 0, 0, after, 0): n / 10 for after, n in [(1, 4), (2, 2), (3, 3), (4, 1)]}
    assert_shares(imagined(steps, 2, models=10_000), expected)


def dyna_q_table(steps, **settings):
    config = dyna_q.Config(gamma=0.5, **settings)
    *fields, terminated = (x[:, None] for x in columns(steps))
    batch = Transition(*fields, terminated, ~terminated)  # time limits must not cut any value off
    learn = jax.jit(lambda k: dyna_q.update(k, dyna_q.init(k, SPEC, config), batch, config)[0])
    state = learn(key())
    assert (state.steps, state.updates) == (len(steps), len(steps) * (1 + config.planning_steps))
    return np.asarray(state.estimates[0].params)


def test_planning_updates_follow_one_another():
    # With one pair to plan from, each of the 1 + 3 updates halves what is left of the error.
    q = dyna_q_table([(0, 1, 16, 0, 1)], planning_steps=3, learning_rate=0.5)
    assert_close(q[0], np.array([0, 15, 0]))
    assert not q[1:].any()


@pytest.mark.parametrize(("model", "reward"), [("counts", 6), ("last_outcome", 8)])
def test_planning_solves_the_model(model, reward):
    steps = [(0, 0, 0, 1, 0), (1, 2, 0, 2, 0), (2, 1, 4, 0, 1), (2, 1, 8, 0, 1)]
    expected = np.zeros((5, 3))
    expected[[0, 1, 2], [0, 2, 1]] = reward / 4, reward / 2, reward
    assert_close(dyna_q_table(steps, planning_steps=100, learning_rate=1, model=model), expected)


def test_dyna_q_plus_rewards_the_time_since_a_pair_was_tried():
    steps = [(0, 0, 1, 4, 1)] + [(0, 1, 2, 4, 1)] * 4
    q = dyna_q_table(steps, planning_steps=300, learning_rate=1, kappa=0.5)
    # The third action was never tried in five steps, so it stays put: q = bonus + q / 2.
    assert_close(q[0], np.array([1 + 0.5 * 4**0.5, 2, 2 * 0.5 * 5**0.5]))


VECTORS = Spec(Box(-9, 9, (2,)), Discrete(3))
CONFIG = dyna.Config(**LINEAR, model_network=jaxrl.MLP(()), loss="mse", target="max", horizon=3)


def dyna_state(config):
    obs = Moments(np.float32([1, -1]), np.float32([4, 1]), np.float32(8))
    effect = Moments(np.float32([0.1, 0, 2]), np.float32([1, 0.25, 9]), np.float32(8))
    return random_state(dyna, VECTORS, config).replace(obs_moments=obs, effect_moments=effect)


def predict(params, moments, obs, action):
    inputs = np.c_[(obs - moments.mean) / np.sqrt(moments.variance), np.eye(3)[action]]
    return linear(params, inputs)[:, :3], linear(params, inputs)[:, 3]


def test_dyna_imagines_a_random_action_and_then_greedy_ones_until_the_model_terminates():
    state, start = dyna_state(CONFIG), np.tile(np.float32([0.5, -0.5]), (30_000, 1))
    found = jax.device_get(jax.jit(dyna.imagine)(key(), state, start, CONFIG))
    obs, action, rewards, ending = start, found.action, [], []
    for _ in range(3):
        effect, logit = predict(state.model.params, state.obs_moments, obs, action)
        effect = [0.1, 0, 2] + effect * [1, 0.5, 3]
        obs = obs + effect[:, :2]
        action = linear(state.agent.params[0], obs, "q").argmax(1)
        rewards.append(effect[:, 2])
        ending.append(expit(logit))
    totals = np.cumsum(np.array(rewards) * [[1], [0.9], [0.81]], 0)
    assert_close(found.reward, pick(totals.T, found.steps - 1), 1e-4)
    assert_close(found.next_obs[~found.terminated], obs[~found.terminated], 1e-4)
    assert_close(found.obs, start)
    assert found.terminated[found.steps < 3].all() and not found.truncated.any()
    going = [np.mean(found.steps > 1), np.mean(found.steps > 2), np.mean(~found.terminated)]
    assert_close(np.array(going), np.cumprod(1 - np.array(ending), 0).mean(1), 0.01)
    assert_close(np.bincount(found.action) / 30_000, np.full(3, 1 / 3), 0.01)


def test_dyna_fits_its_model_and_learns_from_real_and_then_imagined_steps():
    # One action and a model that is sure to terminate leave nothing to chance.
    spec, config = (
        Spec(VECTORS.obs, Discrete(1)),
        CONFIG.replace(planning_steps=2, model_rate_scale=2),
    )
    state, batch = random_state(dyna, spec, config), random_batch(spec, 6)
    state.model.params["params"]["out"]["bias"][3] = 25
    state.obs_moments.seen[...] = state.effect_moments.seen[...] = 0
    new, metrics = jax.jit(dyna.update)(key(), state, batch, config)

    effect = np.c_[batch.next_obs - batch.obs, batch.reward]
    inputs = np.c_[(batch.obs - batch.obs.mean(0)) / batch.obs.std(0), np.ones(6)]

    def model_loss(params):
        outputs = linear(params, inputs)
        error = outputs[:, :3] - (effect - effect.mean(0)) / effect.std(0)
        surprise = np.logaddexp(0, np.where(batch.terminated, -1, 1) * outputs[:, 3])
        return np.mean(error**2) + surprise.mean()

    model = descended(model_loss, state.model.params, 2 * RATE)
    assert_close(new.model.params, model, 1e-4)
    assert_close(metrics.model_loss, model_loss(state.model.params))

    def toward(y, params):
        return descended(lambda x: np.mean((y - linear(x, batch.obs, "q")[:, 0]) ** 2), params)

    next_value = linear(state.agent.target_params[0], batch.next_obs, "q")[:, 0]
    params = toward(batch.reward + 0.9 * ~batch.terminated * next_value, state.agent.params[0])
    reward = batch.reward.mean() + batch.reward.std() * linear(model, inputs)[:, 2]
    assert_close(new.agent.params[0], toward(reward, toward(reward, params)), 1e-4)
    assert new.updates == 3


def test_models_refuse_transitions_of_several_steps():
    with pytest.raises(InputError, match="horizon"):
        dyna.Config(n_step=2)
    for algorithm, spec, shape in (dyna, VECTORS, (2,)), (dyna_q, SPEC, (2, 1)):
        config, batch = algorithm.Config(), random_batch(spec, *shape)
        state = random_state(algorithm, spec, config)
        with pytest.raises(InputError, match="single steps"):
            algorithm.update(key(), state, batch.replace(steps=np.full(shape, 2)), config)
