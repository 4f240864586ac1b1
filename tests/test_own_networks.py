"""Networks from any library, with dropout and with variables that are not weights."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from by_hand import random_batch
from experiments import DQN, assert_same_result, train
from flax import nnx
from probes import assert_close, key

import jaxrl
from jaxrl import Box, Discrete, InputError, Spec, a2c, dqn
from jaxrl.algorithms import registry

DISCRETE, CONTINUOUS = (Spec(Box(-9, 9, (3,)), x) for x in (Discrete(2), Box(-1, 1, (1,))))
DEEP = "dqn dyna pqn a2c ppo q_actor_critic reinforce cem sac td3 q_learning sarsa prediction"


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        passes = self.variable("counts", "passes", lambda: jnp.int32(0))
        passes.value += train
        fixed = self.variable("constants", "gain", lambda: jnp.ones(4)).value
        x = fixed * nn.Dense(4)(nn.BatchNorm(not train, momentum=0.0)(x))
        return nn.Dropout(0.5, deterministic=not train)(x)


class Nnx(nnx.Module):
    def __init__(self, rngs, inputs):
        self.norm = nnx.BatchNorm(inputs, momentum=0.0, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(inputs, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])

    def __call__(self, x):
        return self.layers[1](self.layers[0](self.norm(x)))


class Equinox(eqx.Module):
    norm: eqx.nn.BatchNorm
    layer: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, key, inputs):
        self.norm = eqx.nn.BatchNorm(inputs, "batch", momentum=0.0, mode="ema")
        self.layer, self.dropout = eqx.nn.Linear(inputs, 4, key=key), eqx.nn.Dropout(0.5)

    def __call__(self, x, state, key):
        x, state = self.norm(x, state)
        return self.dropout(self.layer(x), key=key), state


def leaves_at(tree, name):
    return [x for path, x in jax.tree.leaves_with_path(tree) if name in jax.tree_util.keystr(path)]


def after_an_update(name, **settings):
    algorithm = registry.find(name)
    spec, config = CONTINUOUS if name in ("sac", "td3") else DISCRETE, algorithm.Config(**settings)
    batch = random_batch(spec, *((8,) if isinstance(config, jaxrl.ReplayConfig) else (4, 2)))
    batch = batch.replace(obs=batch.obs + 5, next_obs=batch.next_obs + 5)
    batch = batch.replace(
        next_action=batch.action, extras={"log_prob": -np.ones_like(batch.reward)}
    )
    if isinstance(config, jaxrl.EpisodeConfig):
        batch = batch.replace(mask=np.arange(4)[:, None] < [4, 2])

    @jax.jit
    def update(key):
        return algorithm.update(key, algorithm.init(jax.random.key(0), spec, config), batch, config)

    return algorithm, config, batch, update


SMALL = {"cem": {"population": 2}, "td3": {"policy_delay": 1}, "dyna": {"planning_steps": 1}}


@pytest.mark.parametrize("name", DEEP.split())
@pytest.mark.long
def test_an_update_trains_with_dropout_and_moves_statistics_and_acting_does_neither(name):
    algorithm, config, _, update = after_an_update(name, network=Linen(), **SMALL.get(name, {}))
    state, other = update(key(1))[0], update(key(2))[0]
    online = {x: leaves_at(state, x)[0] for x in ("['passes']", "['gain']", "['mean']")}
    assert online["['passes']"] > 0
    assert online["['gain']"].tolist() == [1] * 4
    assert abs(online["['mean']"][:3].mean() - 5) < 1.2  # padding, had it counted, would give 3.75
    is_same = np.array_equal(*(leaves_at(x, "['kernel']")[0] for x in (state, other)))
    assert is_same == (name == "cem")  # which takes no gradient
    if algorithm.value:
        values = algorithm.value(state, np.ones((9, 3), "f4"), config)
        assert np.isfinite(values).all() and np.ptp(values) < 1e-4 * np.abs(values).max()


UNFLAGGED = nn.Sequential([nn.BatchNorm(momentum=0.0), nn.Dense(4), nn.Dropout(0.5)])


@pytest.mark.parametrize(
    "network",
    [Linen(), UNFLAGGED, Nnx, jaxrl.from_equinox(Equinox)],
    ids=["linen", "unflagged", "nnx", "equinox"],
)
def test_each_library_has_both_modes_and_targets_follow_its_statistics(network):
    _, config, batch, update = after_an_update("dqn", network=network, target_period=1, tau=0.5)
    (state, first), (_, second) = update(key(1)), update(key(2))
    assert first.loss != second.loss  # only dropout depends on the key
    pairs = zip(*map(jax.tree.leaves, (state.params, state.target_params)), strict=True)
    means = [
        pair for pair in pairs if pair[0].shape == (3,) and np.allclose(pair[0], batch.obs.mean(0))
    ]
    assert_close([target for _, target in means], [batch.obs.mean(0) / 2])
    assert_close(
        dqn.q_values(state, batch.obs, config)[:1], dqn.q_values(state, batch.obs[:1], config)
    )


@pytest.mark.long
def test_an_nnx_network_with_statistics_and_noise_resumes_exactly(tmp_path):
    config = DQN["config"].replace(
        network=Nnx, noisy=True, normalize_obs=True, normalize_rewards=True
    )
    train(DQN, config=config, steps=200, out=tmp_path)
    result = jaxrl.resume(tmp_path, 400, config=config, progress=False)
    assert_same_result(result, train(DQN, config=config))
    assert {x.shape for x in leaves_at(result.state().params, "noise_scales")} >= {(4, 4), (4, 2)}


def test_noisy_layers_go_by_kind_and_not_by_name():
    class Converter(nn.Module):
        @nn.compact
        def __call__(self, image):
            return nn.Dense(5, name="Converter")(jaxrl.ConvNet((2,), hidden=())(image))

    spec = Spec(Box(0, 1, (3, 3, 1)), Discrete(3))
    state = dqn.init(key(), spec, dqn.Config(network=Converter(), noisy=True))
    assert [x.shape for x in leaves_at(state.params[0]["noise_scales"], "kernel")] == [
        (5, 3),
        (2, 5),
    ]


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_critic_can_have_its_own_torso(name):
    algorithm = registry.find(name)
    config = algorithm.Config(network=jaxrl.MLP((5,)), critic_network=jaxrl.MLP((7,)))
    state = jax.eval_shape(lambda: algorithm.init(key(), CONTINUOUS, config))
    critic = state.critic if name == "ppo" else state.critics
    assert [
        {len(x) for x in leaves_at(part, "['out']['kernel']")} for part in (state.policy, critic)
    ] == [{5}, {7}]


@pytest.mark.parametrize("shared", [False, True])
def test_the_value_loss_reaches_the_policys_torso_only_if_it_is_shared(shared):
    config, batch = a2c.Config(shared_torso=shared), random_batch(DISCRETE, 2, 2)
    state = a2c.init(key(), DISCRETE, config)
    samples, params = (
        a2c.prepare(state, batch, config)[0],
        (state.policy.params, state.critic.params),
    )
    grads = jax.jit(jax.grad(lambda x: a2c.loss(x, state.spec, samples, config)[1].value_loss))(
        params
    )
    assert any(x.any() for x in jax.tree.leaves(grads[0])) == shared
    assert ("torso" in params[1]["params"]) != shared


@pytest.mark.parametrize("name", ["dqn", "pqn", "sac", "td3", "reinforce", "q_actor_critic"])
@pytest.mark.long
def test_normalization_sees_each_batch(name):
    settings = {
        "normalize_obs": True,
        "normalize_rewards": True,
        "network": jaxrl.MLP(()),
        "gamma": 0.0,
    }
    settings |= {"epochs": 1} if name == "pqn" else SMALL.get(name, {})
    _, _, batch, update = after_an_update(name, **settings)
    state, real = update(key())[0], ... if batch.mask is None else batch.mask
    assert_close(state.reward_moments.variance[0], batch.reward[real].var())
    assert abs(leaves_at(state, "['inputs'][0].mean")[0].mean() - 5) < 0.7


def test_what_is_no_network_is_refused():
    for wrong in "MLP", jaxrl.MLP, Nnx(nnx.Rngs(0), 3):
        with pytest.raises(InputError, match="must be a flax network"):
            dqn.Config(network=wrong)
