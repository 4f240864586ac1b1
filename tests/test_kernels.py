"""`jaxrl.jit` joins small operations into kernels, and computes what `jax.jit` does."""

import random
import re
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import assert_close, only_on_cpu

import jaxrl
from jaxrl.experiment.planning import make_plan
from jaxrl.runtime import placement
from jaxrl.xla import kernels

pytestmark = only_on_cpu


def launches_in_loop(jit, function, *arguments):
    """What XLA launches one by one in the program's first loop."""
    text = jit(function).lower(*arguments).compile().as_text()
    body = re.search(r"body=(%[\w.-]+)", text)[1]
    lines = re.search(rf"^{re.escape(body)} .*?^\}}", text, re.M | re.S)[0]
    return [x for x in re.findall(r" ([a-z-]+)\(%", lines) if x not in kernels.FREE]


def noisy_walk(weights, key):
    def step(i, x):
        noise = jax.random.normal(jax.random.fold_in(key, i), x.shape)
        return jnp.tanh(x @ weights + noise - noise.max())

    return jax.lax.fori_loop(0, 9, step, jnp.ones((16, 16)))


def test_operations_around_a_matrix_product_become_one_kernel_each_side():
    arguments = noisy_walk, np.eye(16, dtype="f4"), jaxrl.seed_key(0)
    assert len(launches_in_loop(jaxrl.jit, *arguments)) <= 3
    assert len(launches_in_loop(jax.jit, *arguments)) > 6  # other programs are left alone
    assert_close(*(jit(noisy_walk)(*arguments[1:]) for jit in (jaxrl.jit, jax.jit)))


def test_operations_that_need_the_runtime_stay_between_kernels():
    table, heard = np.float32([np.nan, -np.inf, -0.0, 1e-30, 0.1, *range(200)]), []

    def step(carry, i):
        x, ring = carry
        jax.debug.callback(lambda i: heard.append(int(i)), i, ordered=True)
        x = jnp.sort(jnp.arctan2(x, 1.0 + i), axis=0).at[jnp.array([1, 1, 2]), i].add(x[0, :3])
        x = jax.lax.cond(i % 2 == 0, lambda: x[::-1] + 1, lambda: x * x[:, :1])
        x += jnp.float32(jnp.bfloat16(x) @ jnp.bfloat16(jnp.eye(8))) + x @ x[0]
        x += jax.lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME")[0, 0] / 100
        x = jnp.sin(x + jnp.fft.fft(x).real / 8 + jax.lax.top_k(x, 2)[0][:, 1:])
        return (x, ring.at[i % 3].set(x[i])), (jnp.asarray(table)[i], ring[0])

    def run(x):
        return jax.lax.scan(step, (x, jnp.zeros((3, 8))), jnp.arange(5))

    x = np.arange(64, dtype="f4").reshape(8, 8) / 64
    joined, plain = (jax.block_until_ready(jit(run)(x)) for jit in (jaxrl.jit, jax.jit))
    jax.effects_barrier()
    assert_close(joined, plain, 1e-3)
    assert np.asarray(joined[1][0]).tobytes() == table[:5].tobytes()
    assert heard == [0, 1, 2, 3, 4] * 2


def written(xp, ring, row, value):
    if xp is jnp:
        return ring.at[row].set(value)
    return np.where(np.arange(len(ring))[:, None] == row, value, ring)


def looped(xp, x, y):
    if xp is jnp:
        return jax.lax.fori_loop(0, y[0, 0] % 3, lambda _, x: 3 * x + y, x)
    for _ in range(y[0, 0] % 3):
        x = 3 * x + y
    return x


def chosen(xp, x, y):
    branches = (lambda: x + 1), (lambda: y)
    return jax.lax.switch(x[1, 1] % 2, branches) if xp is jnp else branches[x[1, 1] % 2]()


OPERATIONS = [
    lambda xp, x, y: x * y + 1,
    lambda xp, x, y: x.T - y,
    lambda xp, x, y: x @ y,
    lambda xp, x, y: xp.sort(x, axis=1) ^ y,
    lambda xp, x, y: x + y.max(0),
    lambda xp, x, y: x[y[0] % 6],
    lambda xp, x, y: xp.concatenate([x[2:], y[:2]]),
    lambda xp, x, y: written(xp, x, y[0, 0] % 6, y[1]),
    looped,
    chosen,
]


@pytest.mark.parametrize("seed", [*range(6), 49, 85, 125])
def test_random_loops_that_swap_and_overwrite_their_state_equal_numpy(seed):
    # XLA gets four of these wrong if given xla_cpu_copy_insertion_use_region_analysis too.
    def body(xp, state):
        rng, values = random.Random(seed), list(state)
        for _ in range(14):
            values.append(rng.choice(OPERATIONS)(xp, rng.choice(values), rng.choice(values)))
        return [values[-1], *rng.choices(values, k=2), state[0]]

    def run(state):
        return jax.lax.fori_loop(0, 4, lambda _, state: body(jnp, state), state)

    expected = start = list(np.random.default_rng(seed).integers(0, 99, (4, 6, 6), np.int32))
    for _ in range(4):
        expected = body(np, expected)
    program = jaxrl.jit(run).lower(start).compile()
    assert ".joined" in program.as_text()
    np.testing.assert_array_equal(program(start), expected)


@pytest.mark.parametrize(("size", "is_joined"), [(99, True), (kernels.MAX_BYTES // 4 + 1, False)])
def test_a_program_that_holds_much_data_is_left_as_it_is(size, is_joined):
    data = np.random.default_rng(0).random(size, np.float32)

    def walk(key, i):
        return noisy_walk(jnp.asarray(data)[i] * jnp.eye(16), key)

    assert (
        ".joined" in jaxrl.jit(walk).lower(jaxrl.seed_key(0), 3).compile().as_text()
    ) == is_joined


def test_the_pass_is_in_the_caches_key_and_can_be_turned_off():
    source = Path(kernels.__file__).read_bytes()
    assert f"{zlib.crc32(source):08x}" in jaxrl.jit(jnp.sin).lower(1.0).as_text()
    config = jaxrl.dqn.Config(network=jaxrl.MLP(()), buffer_size=100, learning_starts=0)
    plan = make_plan("CartPole-v1", config, steps=100, eval_episodes=0, join_kernels=False)
    assert ".joined" not in placement.place(plan, plan.members).programs[0].advance.as_text()


def test_jit_passes_on_the_options_of_jax():
    def scale(x, times, name):
        return x * len(name) * times

    compiled = jaxrl.jit(static_argnames="name", donate_argnames="x", compiler_options={})(scale)
    x = jnp.ones(2)
    assert compiled(x, 2, name="abc").tolist() == [6, 6]
    assert x.is_deleted()
    with pytest.raises(jaxrl.InputError, match="takes a function"):
        jaxrl.jit("dqn")


@pytest.mark.parametrize("buffer_size", [1_000, 2_000_000])
def test_train_joins_kernels_and_keeps_one_copy_of_the_ring(buffer_size):
    config = jaxrl.dqn.Config(network=jaxrl.MLP(()), buffer_size=buffer_size, learning_starts=0)
    plan = make_plan("CartPole-v1", config, steps=100, eval_episodes=0)
    advance = placement.place(plan, plan.members).programs[0].advance
    assert ".joined" in advance.as_text()
    assert advance.memory_analysis().alias_size_in_bytes > 42 * buffer_size


@pytest.mark.parametrize(
    ("hashes", "shape", "is_joined"), [(2, "256,3", True), (4, "256,3", False), (4, "2", True)]
)
def test_an_array_drawn_through_a_chain_of_hashes_is_not_joined(hashes, shape, is_joined):
    array = f"u32[{shape}]"
    module = [
        "%draw {",
        f"%x0 = {array} parameter(0)",
        *(f"%x{i + 1} = {array} xor(%x{i}, %x{i})" for i in range(40 * hashes)),
        "}",
        "ENTRY %main {",
        f"%seed = {array} parameter(0)",
        f"%drawn = {array} fusion(%seed), kind=kLoop, calls=%draw",
        f"ROOT %copied = {array} copy(%drawn)",
        "}",
    ]
    assert (kernels.ONE_KERNEL in kernels.join("\n".join(module))) == is_joined
