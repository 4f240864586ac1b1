"""A researcher's own algorithm or environment, beside the built-in ones, and their diagnostics."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from by_hand import LINEAR, RATE, random_batch
from probes import assert_close, forever, key

import jaxrl
from jaxrl import InputError, a2c, dqn, ppo
from jaxrl.algorithms import registry

SPEC = jaxrl.Spec(jaxrl.Box(-9, 9, (3,)), jaxrl.Discrete(2))


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))


class Nested(NamedTuple):
    agent: Any
    steps: Any  # its own, and no clock


def test_a_nested_state_counts_updates_keeps_its_own_steps_and_names_no_column_twice():
    class Config(ppo.Config):
        pass

    def init(key, spec, config):
        return Nested(ppo.init(key, spec, config), jnp.int32(0))

    def act(key, state, *rest, **named):
        return ppo.act(key, state.agent, *rest, **named)

    def update(key, state, batch, config):
        return Nested(ppo.update(key, state.agent, batch, config)[0], state.steps + 7), {
            "step": 3.0
        }

    jaxrl.register(jaxrl.Algorithm("nested", Config, init, act, update))
    run = jaxrl.make_train(forever(), Config(network=jaxrl.MLP(()), rollout_length=2), 32)
    state, metrics = jax.jit(run)(key())
    columns = [metrics[name].tolist() for name in ("step", "updates", "metric_step")]
    assert columns == [[16, 32], [16, 32], [3, 3]]
    restarted = run.init(key(), state).state
    assert (restarted.steps, restarted.agent.steps, restarted.agent.updates) == (14, 0, 0)


def test_a_variant_has_its_parents_presets_and_priorities_but_its_own_defaults():
    class Config(dqn.Config):
        n_step, learning_rate = 2, dqn.Config.learning_rate

    jaxrl.variant("mine", Config, dqn.update)
    mine, parent = (jaxrl.preset(name, "Acrobot-v1").config for name in ("mine", "dqn"))
    assert (type(mine), vars(mine)) == (Config, vars(parent) | {"n_step": 2, "learning_rate": 1e-3})
    assert registry.find(mine).priority == "priority"
    with pytest.raises(InputError, match="subclass of an algorithm's Config"):
        jaxrl.variant("other", jaxrl.RolloutConfig, dqn.update)


@pytest.mark.parametrize("injected", [False, True])
@pytest.mark.long
def test_a_warm_start_restarts_a_schedule_inside_optax(injected):
    sgd = optax.inject_hyperparams(optax.sgd) if injected else optax.sgd
    config = a2c.Config(network=jaxrl.MLP(()), optimizer=sgd(optax.linear_schedule(0.1, 0, 1)))
    run = jaxrl.make_train(forever(), config, 256)
    spent = jax.jit(run)(key())[0]
    state = run.advance(run.init(key(), spent), 1)[0].state
    assert optax.tree.norm(optax.tree.sub(state.critic.params, spent.critic.params)) > 0.01


def test_a_loss_can_penalize_weights_and_normalization_is_never_skipped():
    def proximal(params, state, *rest):
        gap = optax.tree.sub(*map(jaxrl.weights_of, (params, state.target_params)))
        return optax.tree.sum(gap), {}

    config = dqn.Config(**LINEAR, normalize_obs=True)
    state = dqn.init(key(), SPEC, config)
    new, _ = dqn.update(key(), state, random_batch(SPEC, 2), config, loss=proximal)
    assert_close(new.params[0]["params"]["q"]["bias"], np.full(2, -RATE))
    with pytest.raises(InputError, match="would never move"):
        dqn.apply_gradients(state, state.params, config)


def test_another_advantage_estimator_is_what_the_policy_follows():
    def only_rewards(rollout, value, next_value, config):
        return rollout.reward, value

    config, batch = a2c.Config(**LINEAR), random_batch(SPEC, 3, 2)
    state = a2c.init(key(), SPEC, config)
    new, metrics = jax.jit(functools.partial(a2c.update, advantages=only_rewards))(
        key(), state, batch, config
    )
    assert_close(new.critic.params, state.critic.params)
    assert_close(metrics.policy_loss, np.log(2) * batch.reward.mean(), 0.02)


@pytest.mark.parametrize("limit", [None, 1e-3])
def test_the_gradient_norm_is_that_before_clipping(limit):
    config, batch = dqn.Config(**LINEAR), random_batch(SPEC, 6)
    state = dqn.init(key(), SPEC, config)
    step = optax.tree.sub(jax.jit(dqn.update)(key(), state, batch, config)[0].params, state.params)
    metrics = jax.jit(dqn.update)(key(), state, batch, config.replace(max_grad_norm=limit))[1]
    assert_close(metrics.gradient_norm, optax.tree.norm(step) / RATE, 1e-4)


@pytest.mark.long
def test_a_sampled_norm_is_that_of_every_sixteenth_update():
    def norms(limit):
        config = dqn.Config(**{**LINEAR, "max_grad_norm": limit}, learning_starts=0)
        return jax.jit(jaxrl.make_train(forever(), config, 8 * 33))(key())[1]["gradient_norm"]

    assert_close(norms(None), np.where(np.arange(33) % 16, np.nan, norms(1e9)))


def test_ppos_diagnostics_and_its_limit_on_drift():
    config = ppo.Config(
        **{**LINEAR, "learning_rate": 0}, num_envs=2, rollout_length=2, minibatches=1, target_kl=1.0
    )
    ratios = np.float32([[1, 1.1], [2, 0.5]])
    batch = random_batch(SPEC, 2, 2).replace(extras={"log_prob": np.log(0.5 / ratios)})
    state = optax.tree.zeros_like(ppo.init(key(), SPEC, config))
    new, metrics = jax.jit(ppo.update)(key(), state, batch, config)
    assert_close(
        [metrics.approx_kl, metrics.clip_fraction], [np.mean(ratios - 1 - np.log(ratios)), 0.5]
    )
    assert (new.updates, metrics.explained_variance) == (4, 0)
    new, _ = jax.jit(ppo.update)(
        key(), state, batch, config.replace(target_kl=0.1, learning_rate=1)
    )
    assert_close((new.policy, new.updates), (state.policy, 0), 0)


def test_schedules_are_logged():
    settings = {"learning_rate": 0.4, "decay_steps": 4, "epsilon_end": 0, "epsilon_steps": 2}
    metrics = jax.jit(jaxrl.make_train(forever(), jaxrl.sarsa.Config(**settings), 4))(key())[1]
    assert_close(
        [metrics["learning_rate"], metrics["epsilon"]],
        [np.float32([0.4, 0.3, 0.2, 0.1]), np.float32([1, 0.5, 0, 0])],
    )


class Counter(jaxrl.Environment):
    """Three steps, each of which pays the action."""

    time_limit = 3

    def begin(self, key, count, clock):
        return (jnp.zeros(count, int),) * 2

    def advance(self, key, state, action):
        time, ended = (state + 1) % 3, state == 2
        info = {
            "Seen": {"time": state + 1, "last": ended},
            "step": action,
            "grid": jnp.ones((len(state), 2)),
        }
        return jaxrl.Step(time, time, action, ended, ended & False, state + 1, info)


COUNTER = Counter(None, jaxrl.Spec(jaxrl.Discrete(4), jaxrl.Discrete(2)))


@pytest.mark.parametrize("name", ["q_learning", "reinforce", "dqn"])
def test_an_environment_of_ones_own_trains_resumes_and_logs_its_info(name, tmp_path):
    config = registry.find(name).Config(
        learning_rate=0.05, **({} if name == "q_learning" else {"network": jaxrl.MLP(())})
    )
    jaxrl.train(
        COUNTER,
        config,
        1_200,
        out=tmp_path,
        log_info=["Seen/*", "step"],
        greedy=True,
        progress=False,
    )
    result = jaxrl.resume(tmp_path, 1_500, env=COUNTER, progress=False)
    logged = result.curves.dropna(subset="train_return")
    assert set(logged[["Seen/time", "Seen/last"]].itertuples(index=False, name=None)) == {(3, 1)}
    assert logged["info/step"].between(0, 1).all()
    assert result.runs["final_return"].tolist() == [3]
    with pytest.raises(InputError, match="info 'grid'"):
        jaxrl.train(COUNTER, config, 1_200, log_info=["grid"])
