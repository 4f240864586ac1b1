"""The forms that an accelerator takes compute the same as a CPU's, and go to accelerators only."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from memory_probes import DOORS
from probes import assert_close, key, keys, only_on_cpu, short_or_long, two_steps

import jaxrl
from jaxrl import dqn
from jaxrl.core.transition import blank
from jaxrl.envs.adapt import make_task
from jaxrl.loops.evaluation import evaluate
from jaxrl.rules.exploration import epsilon_greedy
from jaxrl.xla import graph, packing, staging
from jaxrl.xla.control import BLOCK, recurrence, refill
from jaxrl.xla.platforms import tracing_for
from jaxrl.xla.rewrites import ELEMENTWISE

NETWORK = {"network": jaxrl.MLP((5,), "tanh"), "num_envs": 2}
REPLAY = {**NETWORK, "replay_ratio": 0.5, "learning_starts": 4, "batch_size": 4, "buffer_size": 20}
ROLLOUT = {**NETWORK, "rollout_length": 4, "epochs": 1, "minibatches": 2}
PENDULUM = jaxrl.make_env("Pendulum-v1", {"max_steps_in_episode": 5})


def on_both(function, *arguments):
    """What a function computes in a CPU's forms, and in an accelerator's."""
    results = []
    for platform in ("cpu", "accelerator"):
        with tracing_for(platform):
            results.append(jax.jit(function)(*arguments))
    return results


@pytest.mark.parametrize(
    ("env", "config", "iterations"),
    [
        (PENDULUM, jaxrl.td3.Config(**REPLAY), BLOCK + 3),
        (two_steps(noise=1), dqn.Config(**REPLAY, prioritized=True, n_step=2), BLOCK + 3),
        (PENDULUM, jaxrl.ppo.Config(**ROLLOUT, normalize_rewards=True), 3),
        (short_or_long(), jaxrl.reinforce.Config(**NETWORK, batch_episodes=5), 2),
        (
            DOORS.pair(),
            jaxrl.pqn.Config(**ROLLOUT | {"network": jaxrl.Recurrent(jaxrl.MLP(()), 3)}),
            2,
        ),
    ],
    ids=["td3", "dqn", "ppo", "reinforce", "memory and masks"],
)
def test_runs_and_evaluations_agree_with_the_cpus(env, config, iterations):
    run = jaxrl.make_train(env, config, 1_000, log_episodes=40)

    def one(key):
        carry, metrics = run.advance(run.init(key), iterations)
        return carry, metrics, evaluate(key, run.setup, carry.state, 0, 3, 40, True)

    assert_close(*on_both(jax.vmap(one), keys(2)), 1e-3)


@pytest.mark.parametrize("is_costly", [False, True])
def test_only_the_rows_that_are_due_are_refilled(is_costly):
    due = np.random.default_rng(0).random((3, 70)) < [[0], [0.1], [1]]

    def refilled(due):
        return refill(due, lambda rows: {"x": -rows}, {"x": jnp.arange(70)}, is_costly)["x"]

    for found in on_both(jax.vmap(refilled), due):
        assert_close(found, np.where(due, -1, 1) * np.arange(70))


def test_blocks_log_each_iteration_at_its_own_point_and_are_differentiable():
    def outcome(rate):
        config = jaxrl.q_learning.Config(learning_rate=rate, epsilon_end=1)
        state, metrics = jaxrl.make_train(two_steps(noise=1), config, 250)(key())
        return state.estimates[0].params.sum(), metrics

    cpu, accelerator = on_both(jax.value_and_grad(outcome, has_aux=True), 0.1)
    assert_close(cpu, accelerator)
    assert abs(cpu[1]) > 1


@only_on_cpu
def test_where_blocks_are_cut_changes_no_bit():
    run = jaxrl.make_train(two_steps(noise=1), jaxrl.q_learning.Config(), 1_000, log_episodes=50)
    with tracing_for("accelerator"):
        carry = start = run.init(key())
        for iterations in (1, 0, BLOCK + 5, BLOCK, 7):
            carry, _ = run.advance(carry, jnp.int32(iterations))
        assert_close(carry, run.advance(start, jnp.int32(2 * BLOCK + 13))[0], 0)


@pytest.mark.parametrize("name", ["Asterix-MinAtar", "Snake-misc", "Breakout-MinAtar"])
def test_environments_step_the_same_without_their_waits(name):
    task = make_task(name)

    def play(root):
        def step(envs, key):
            envs, transition, _ = task.step(key, envs, task.spec.action.sample(key, 8))
            return envs, transition

        return jax.lax.scan(step, task.reset(root, 8), jax.random.split(root, 200))[1]

    cpu, accelerator = on_both(play, key())
    assert_close(cpu, accelerator, 0)
    assert cpu.reward.any()


def test_a_wrappers_own_loop_keeps_its_length():
    class Counting(jaxrl.wrappers.Wrapper):
        def step(self, *arguments):
            obs, state, reward, *rest = self.env.step(*arguments)
            return obs, state, jax.lax.while_loop(lambda x: x < 20, lambda x: x + 1, reward), *rest

    task = make_task(jaxrl.make_env("Asterix-MinAtar", wrappers=[Counting]))
    with tracing_for("accelerator"):
        step = jax.jit(lambda key: task.step(key, task.reset(key, 1), np.int32([0]))[1].reward)
        assert step(key()).tolist() == [20]


def test_passes_that_were_not_made_leave_gradients_finite():
    def total(weight):
        def body(x, _):
            return x + 1, jnp.sqrt((weight * x) ** 2)

        return staging.scan(body, 1.0, jnp.arange(8), passes=3)[1][:3].sum()

    assert jax.grad(total)(2.0) == 1 + 2 + 3


def loop_of(jaxpr):
    """The names of the primitives in a program's last scan."""
    last = [one for one in jaxpr.eqns if one.primitive.name == "scan"][-1]
    return {one.primitive.name for one in graph.within(last)}


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_staged_scan_moves_out_what_it_may_and_keeps_effects_in_order(impl):
    root, heard = jax.random.key(0, impl=impl), []

    def body(carry, x):
        count, total, large = carry
        jax.debug.callback(lambda count: heard.append(int(count)), count, ordered=True)
        noise = jax.random.uniform(jax.random.fold_in(root, count), (3,))
        doubled = jax.pure_callback(lambda x: 2 * x, jax.ShapeDtypeStruct((), "f4"), x)
        total = jnp.sin(total + noise * jnp.log(x) + doubled)
        return ((count + 3) % 7, total, large + total[0]), (jnp.exp(total).sum(), large.std())

    arguments = (jnp.int32(1), jnp.zeros(3), jnp.arange(5_000.0)), jnp.arange(1.0, 6)
    staged = jax.jit(lambda *x: staging.scan(body, *x))
    assert_close(staged(*arguments), jax.lax.scan(body, *arguments), 1e-4)
    jax.effects_barrier()
    assert heard == [1, 4, 0, 3, 6] * 2
    inside = loop_of(staged.trace(*arguments).jaxpr)
    assert {"sin", "square", "pure_callback"} <= inside  # the spread would need all of `large` kept
    assert not {"log", "exp"} & inside
    assert ("random_bits" in inside) == (impl == "rbg")


@pytest.mark.parametrize("seed", range(3))
def test_elementwise_forms_equal_the_operations_that_they_replace(seed):
    rng = np.random.default_rng(seed)
    x = rng.choice(np.float32([0, 1, 1, -2, np.nan, -np.inf]), (5, 3, 2))
    where = rng.integers(-4, 5, (5, 2), np.int32)

    def function(x, where):
        marked = jax.vmap(lambda x, at: x.at[at[0], at[1]].set(7.0))(x, where)
        reduced = x.sum((1, 2)), x.max(1), x.min(0), (x > 0).any(2), (x > -1).all(1), x.argmax(1)
        return marked, x[0].at[where[0, 0], 1].set(9.0), reduced

    rewritten = jax.jit(lambda *a: graph.rewritten(function, ELEMENTWISE, *a))
    assert_close(rewritten(x, where), function(jnp.asarray(x), where), 0)
    assert not re.search("reduce_|argmax|scatter", str(rewritten.trace(x, where).jaxpr))


def test_packing_loses_no_bit():
    ints = np.int32([0, -1, 2**31 - 1, -(2**31), 2**24 + 1, 65_536])
    tree = [ints, np.float32([[np.nan, -0.0]]), np.array(True), np.uint8([255]), np.uint32(2**31)]
    packed = packing.pack(jax.tree.map(jnp.asarray, tree))
    assert list(packed) == ["float32", "uint8", "uint32"]
    for given, back in zip(tree, packing.unpack(packed, tree), strict=True):
        assert (back.dtype, np.asarray(back).tobytes()) == (given.dtype, given.tobytes())


@pytest.mark.parametrize(("reverse", "expected"), [(False, [1, 4, 3, 19]), (True, [11, 2, 23, 4])])
def test_a_recurrence(reverse, expected):
    term, factor = np.float32([1, 2, 3, 4]), np.float32([5, 2, 0, 5])
    factor = np.float32([5, 0, 5, 2]) if reverse else factor
    for result in on_both(lambda *x: recurrence(*x, reverse), term, factor):
        assert result.tolist() == expected


def exported(function, platform, *arguments):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


def test_forms_follow_the_platform_that_is_compiled_for():
    run = jaxrl.make_train(PENDULUM, jaxrl.td3.Config(**REPLAY), 4 + 2 * BLOCK)
    cpu, cuda = (exported(jax.vmap(run), platform, keys(3)) for platform in ("cpu", "cuda"))
    block_of_noise = f"tensor<3x{BLOCK}x4x1xf32>"
    assert ("stablehlo.case" in cpu, block_of_noise in cpu) == (True, False)
    assert ("stablehlo.case" in cuda, block_of_noise in cuda) == (False, True)


def test_a_run_that_closes_over_a_traced_value_still_has_both_forms():
    def train(scale):
        config = jaxrl.prediction.Config(policy=lambda key, obs: jnp.int32(scale * obs))
        with jax.ensure_compile_time_eval():
            run = jaxrl.make_train(two_steps(second=np.arange(8)), config, 40)
        return run(key())[1]["train_return"][-1]

    assert jax.jit(jax.vmap(train))(np.float32([2, 5])).tolist() == [2, 5]


@pytest.mark.parametrize(("chosen", "expected"), [(None, "HIGH"), ("highest", "HIGHEST")])
@pytest.mark.parametrize("network", [jaxrl.MLP((9, 9)), nn.Dense(9)], ids=["ours", "flax"])
def test_no_product_on_a_tpu_rounds_to_bfloat16_unless_asked(network, chosen, expected):
    config = dqn.Config(**{**REPLAY, "network": network})
    spec = jaxrl.Spec(jaxrl.Box(0, 1, (6,)), jaxrl.Discrete(6))
    batch = blank(spec, 7)
    with jax.default_matmul_precision(chosen):
        text = exported(dqn.update, "tpu", key(), dqn.init(key(), spec, config), batch, config)
    assert set(re.findall(r"dot_general.*precision = \[(\w+)", text)) == {expected}


def test_a_maximum_that_was_rounded_differently_still_gives_the_best_action():
    class Recomputed(np.ndarray):
        def max(self, *arguments, **options):
            return np.asarray(self).max(*arguments, **options) + self.error

    for Recomputed.error in (1e-5, -1e-5):
        q = np.float32([[1, 3, 2], [-np.inf, -5, -4]]).view(Recomputed)
        assert epsilon_greedy(key(), q, 0.0).tolist() == [1, 2]
