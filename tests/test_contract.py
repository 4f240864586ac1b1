"""What every registered algorithm promises."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from by_hand import (
    random_batch,
)
from gymnax.environments import spaces
from probes import Clock, ClockParams, assert_close, assert_same, key, keys, two_steps

import jaxrl
from jaxrl import InputError
from jaxrl.algorithms import VARIANTS, registry

SMALL = {
    "network": jaxrl.MLP(()),
    "model_network": jaxrl.MLP(()),
    "num_envs": 2,
    "rollout_length": 2,
    "batch_size": 4,
    "buffer_size": 16,
    "learning_starts": 4,
    "batch_episodes": 2,
    "population": 2,
    "planning_steps": 2,
    "minibatches": 1,
    "epochs": 2,
    "atoms": 3,
}
SHORT = ClockParams(max_steps_in_episode=3)
ENVS = (Clock(), SHORT), (Clock(actions=spaces.Box(-2, 2, (1,))), SHORT), two_steps(limit=3)
WHOLE_RETURNS = {"reinforce", "cem"}  # any other algorithm must bootstrap


class Case(NamedTuple):
    name: str
    algorithm: Any
    config: Any
    run: Any
    fresh: Any
    state: Any  # after some learning, so that its values differ between observations
    batch: Any
    update: Any
    traces: list


def small_run(name):
    """A tiny run on the first environment that the algorithm accepts."""
    fields = {field.name for field in dataclasses.fields(registry.find(name).Config)}
    for env in ENVS:
        for left_out in (), ("network",):
            changes = {k: x for k, x in SMALL.items() if k in fields and k not in left_out}
            try:
                config = registry.find(name).Config(**changes)
                if name in VARIANTS:
                    config = jaxrl.preset(name, env, **changes).config
                return jaxrl.make_train(env, config, steps=200)
            except InputError:
                continue
    pytest.fail(f"{name} accepts none of the probe environments")


@pytest.fixture(scope="module", params=registry.names())
def case(request):
    run = small_run(request.param)
    algorithm, config, spec = run.setup.algorithm, run.setup.config, run.setup.task.spec
    fresh = algorithm.init(key(), spec, config)
    shape = (4,) if isinstance(config, jaxrl.ReplayConfig) else (2, 2)
    obs = random_batch(spec, 1).obs
    extras = jax.eval_shape(lambda: algorithm.act(key(), fresh, obs, config))[1]

    def batch(seed=0):
        made = random_batch(spec, *shape, seed=seed).replace(
            extras=jax.tree.map(lambda x: np.zeros(shape + x.shape[1:], x.dtype), extras)
        )
        if isinstance(config, jaxrl.EpisodeConfig):
            return made.replace(mask=np.array([[True, True], [True, False]]))
        needs_next = getattr(config, "needs_next_action", False)
        return made.replace(next_action=made.action[::-1]) if needs_next else made

    traces = []

    @jax.jit
    def update(*arguments):
        traces.append(None)
        return algorithm.update(*arguments)

    state = fresh
    for seed in range(1, 4):
        state, _ = update(key(seed), state, batch(seed), config)
    return Case(request.param, algorithm, config, run, fresh, state, batch, update, traces)


def differ(a, b):
    return not all(jax.tree.leaves(jax.tree.map(np.array_equal, a, b)))


def test_update_is_pure(case):
    inputs = case.state, case.batch()
    before = jax.tree.map(np.array, inputs)
    first, again = (case.update(key(), *inputs, case.config) for _ in range(2))
    assert_same(first, again)
    assert_close(inputs, before, 0)
    assert differ(first[0], case.state)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(first))
    assert not case.update.trace(key(), *inputs, case.config).jaxpr.effects


def test_update_keeps_the_structure_and_types_of_the_state(case):
    def types(state):
        return [(x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, jax.tree.leaves(state))]

    assert jax.tree.structure(case.state) == jax.tree.structure(case.fresh)
    assert types(case.state) == types(case.fresh)
    assert not any(weak for *_, weak in types(case.fresh))


def test_other_numbers_do_not_trace_again(case):
    changed = jax.tree.map(lambda x: x / 2 if isinstance(x, float) else x + 1, case.config)
    for config in changed, case.config.replace(gamma=1):
        case.update(key(7), case.state, case.batch(7), config)
    assert len(case.traces) == 1


@pytest.mark.long
def test_vmap_agrees_with_a_loop(case):
    states, batches = (case.fresh, case.state), (case.batch(4), case.batch(5))
    configs = case.config, case.config.replace(gamma=0.5)
    runs = list(zip(keys(2), states, batches, configs, strict=True))

    def stacked(trees):
        return jax.tree.map(lambda *x: np.stack(x), *trees)

    together = jax.jit(jax.vmap(case.algorithm.update))(*stacked(runs))
    assert_close(together, stacked([case.update(*run) for run in runs]), 1e-4)


def test_a_whole_run_lowers_for_accelerators_without_calling_the_host(case):
    exported = jax.export.export(jax.jit(case.run), platforms=["cuda", "tpu"])(key())
    text = exported.mlir_module()
    assert "stablehlo.while" in text
    assert not any(f"stablehlo.{op}" in text for op in ("send", "recv", "infeed", "outfeed"))
    assert not exported.ordered_effects and not exported.unordered_effects


def test_arguments_in_the_wrong_order_are_named(case):
    batch = case.batch()
    obs = random_batch(case.run.setup.task.spec, 1).obs
    for function, data in (case.algorithm.update, batch), (case.algorithm.act, obs):
        for wrong in (case.state, key(), data, case.config), (key(), case.state, case.config, data):
            with pytest.raises(InputError):
                function(*wrong)


def test_shapes_that_would_broadcast_are_refused(case):
    batch = case.batch()
    update = functools.partial(case.algorithm.update, key(), case.state, config=case.config)
    for field in "obs", "action", "reward", "next_obs", "terminated", "truncated":
        value = getattr(batch, field)
        for wrong in value[..., None], value[:1]:
            with pytest.raises(InputError, match=field):
                update(batch=batch.replace(**{field: wrong}))
    for wrong in (lambda x: x[0]), (lambda x: x[None]):
        with pytest.raises(InputError, match="shape"):
            update(batch=jax.tree.map(wrong, batch))


@pytest.mark.parametrize(("terminated", "truncated"), [(False, True), (True, False), (True, True)])
def test_the_last_observation_counts_after_a_time_limit_only(case, terminated, truncated):
    batch = case.batch()
    shape = batch.reward.shape
    batch = batch.replace(
        terminated=np.full(shape, terminated), truncated=np.full(shape, truncated)
    )

    def errors(fill):
        ending = batch.replace(next_obs=np.full_like(batch.next_obs, fill))
        metrics = case.update(key(), case.state, ending, case.config)[1]
        metrics = metrics if isinstance(metrics, dict) else metrics._asdict()
        return metrics.get("td_error", metrics)  # a model may learn from any last observation

    if terminated or case.name in WHOLE_RETURNS:
        assert_same(errors(0), errors(1))
    else:
        assert differ(errors(0), errors(1))
