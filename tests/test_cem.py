"""The cross-entropy method, as a search over any pytree and over a policy's weights."""

import jax
import numpy as np
import pytest
from by_hand import linear, random_batch, random_state
from probes import assert_close, key, keys

import jaxrl
from jaxrl import Box, Discrete, InputError, Spec, cem

tell = jax.jit(cem.tell)


@pytest.mark.parametrize(
    ("fraction", "generation", "elites", "extra"),
    [(0.4, 0, [3, 0], 4), (0.6, 3, [3, 0, 4], 1), (0.0, 9, [3], 0), (0.8, 4, [3, 0, 4, 2], 0)],
)
def test_tell_refits_to_the_best_and_adds_fading_variance(fraction, generation, elites, extra):
    config = cem.Config(elite_fraction=fraction, extra_std=2, extra_generations=4)
    rng = np.random.default_rng(0)
    candidates = {"a": np.float32(rng.normal(size=5)), "b": np.float32(rng.normal(size=(5, 2, 3)))}
    old = jax.tree.map(lambda x: x[0], candidates)
    scores = np.float32([5, np.nan, -np.inf, 7, 1])
    new = tell(cem.Search(old, old, np.int32(generation)), candidates, scores, config)
    assert_close(new.mean, jax.tree.map(lambda x: x[elites].mean(0), candidates))
    assert_close(new.std, jax.tree.map(lambda x: np.sqrt(x[elites].var(0) + extra), candidates))
    assert new.generation == generation + 1
    with pytest.raises(InputError, match="scores must have shape"):
        cem.tell(new, candidates, scores[:, None], config)


def test_ask_draws_each_leaf_independently():
    config = cem.Config(population=10_000, initial_std=3)
    drawn = jax.jit(lambda k: cem.ask(k, cem.start({"a": 1, "b": -2.0}, config), config))(key())
    z = (np.stack([drawn["a"], drawn["b"]]) - [[1], [-2]]) / 3
    assert_close((z.mean(1), np.cov(z)), (np.zeros(2), np.eye(2)), 0.04)


def test_ask_and_tell_find_the_peak_of_a_pytree_objective():
    config, peak = cem.Config(extra_generations=20), {"a": 4.0, "b": np.array([-3.0, 2.0])}

    def generation(search, key):
        x = cem.ask(key, search, config)
        distance = (x["a"] - peak["a"]) ** 2 + ((x["b"] - peak["b"]) ** 2).sum(1)
        return cem.tell(search, x, -distance, config), None

    first = {"a": 0.0, "b": np.zeros(2)}
    search = jax.jit(lambda keys: jax.lax.scan(generation, cem.start(first, config), keys)[0])
    assert_close(search(keys(30)).mean, peak, 0.01)


def test_candidates_play_their_own_episodes_and_are_scored_by_them():
    spec = Spec(Box(-9, 9, (2,)), Box(0, 4, (1,)))
    config = cem.Config(network=jaxrl.MLP(()), population=3, episodes_per_candidate=2, gamma=0.5)
    state, batch = random_state(cem, spec, config), random_batch(spec, 2, 6)
    candidates = [jax.tree.map(lambda x, i=i: x[i], state.candidates) for i in range(3)]
    obs, episode = batch.obs[0], np.int32([4, 0, 2, 5, 1, 3])
    expected = [2 + 2 * linear(candidates[i % 3], x) for i, x in zip(episode, obs, strict=True)]
    actions, _ = jax.jit(cem.act_in_episode)(key(), state, obs, config, episode)
    assert_close(actions, np.array(expected))
    actions, _ = jax.jit(cem.act)(key(), state, obs, config)
    assert_close(actions, 2 + 2 * linear(state.search.mean, obs))

    # Scores of 2, 3 and 2.5. Without the discount or the mask another candidate would win.
    reward = np.float32([[4, 1, 0, 0, 5, 0], [99, 0, 4, 0, 0, 6]])
    batch = batch.replace(reward=reward, mask=reward < 99)
    new, metrics = jax.jit(cem.update)(key(), state, batch, config)
    assert_close(new.search.mean, candidates[1])
    assert_close(tuple(metrics), (2.5, 3, config.extra_std))
    for old, drawn in zip(*map(jax.tree.leaves, (state.candidates, new.candidates)), strict=True):
        assert (old != np.asarray(drawn)).all()
    with pytest.raises(InputError, match="as many episodes"):
        jax.eval_shape(cem.update, key(), state, jax.tree.map(lambda x: x[:, :5], batch), config)


def test_a_discrete_policy_takes_its_largest_output():
    spec, config = Spec(Box(-9, 9, (2,)), Discrete(3)), cem.Config(network=jaxrl.MLP(()))
    state, obs = random_state(cem, spec, config), random_batch(spec, 20).obs
    actions, _ = jax.jit(cem.act)(key(), state, obs, config)
    assert_close(actions, linear(state.search.mean, obs).argmax(1))
