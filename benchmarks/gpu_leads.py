"""Ideas for speeding up a GPU, each timed as a variant of one DQN workload.

    python benchmarks/gpu_leads.py [cartpole|minatar] [--seeds 1 128 2048]

The first row is what `jaxrl.train` runs. A variant that wins belongs among the defaults.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxrl
from jaxrl.bench.workloads import WORKLOADS

ITERATIONS = 200
GRAPHED = (
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,CONVOLUTION,WHILE"
)
GRAPHS = {"xla_gpu_enable_command_buffer": GRAPHED}


class LibraryConv(nn.Module):
    @nn.compact
    def __call__(self, image):
        return jaxrl.MLP((128,))(nn.relu(nn.Conv(16, (3, 3), padding="VALID")(image)))


def variants(config):
    concurrent = GRAPHS | {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
    flat = config.replace(optimizer=lambda rate: optax.flatten(optax.adam(rate)))
    yield "default", {}
    yield "one scan, rather than blocks", {"unroll": 1}
    yield "unrolled by 4", {"unroll": 4}
    yield "loops in CUDA graphs", {"options": GRAPHS}
    yield "concurrent CUDA graphs", {"options": concurrent}
    yield "no Triton products", {"options": {"xla_gpu_enable_triton_gemm": False}}
    yield "one flat Adam vector", {"config": flat}
    yield "threefry keys", {"key": jax.random.key}
    yield "bfloat16", {"config": config.replace(network=config.network.clone(bfloat16=True))}
    if isinstance(config.network, jaxrl.ConvNet):
        yield "lax.conv", {"config": config.replace(network=LibraryConv())}


def build(pool, env, seeds, config, options=None, unroll=0, key=jaxrl.seed_key):
    """Futures of the programs that start the runs and advance them."""
    run = jaxrl.make_train(env, config, steps=10**6)

    def advance(carry, iterations):
        if unroll <= 1:
            return run.advance(carry, ITERATIONS if unroll else iterations)
        return jax.lax.scan(lambda x, _: run.advance(x, 1), carry, length=ITERATIONS, unroll=unroll)

    start = jax.jit(lambda: jax.vmap(lambda seed: run.init(key(seed)))(jnp.arange(seeds)))
    onward = jaxrl.jit(jax.vmap(advance, (0, None)), donate_argnums=0).lower(start.eval_shape(), 0)
    return pool.submit(start.lower().compile), pool.submit(onward.compile, options)


def microseconds(start, advance):
    carry, times = start(), []
    for _ in range(4):
        began = time.perf_counter()
        carry, _ = jax.block_until_ready(advance(carry, ITERATIONS))
        times.append(time.perf_counter() - began)
    return 1e6 * min(times[1:]) / ITERATIONS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", nargs="?", default="cartpole", choices=WORKLOADS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 128, 2048])
    flags = parser.parse_args()
    env, config, _ = WORKLOADS[flags.workload]
    with ThreadPoolExecutor() as pool:  # everything compiles before anything is timed
        built = {
            (seeds, name): build(pool, env, seeds, **{"config": config, **changes})
            for seeds in flags.seeds
            for name, changes in variants(config)
        }
    print(f"{flags.workload} on {jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print("| seeds | variant | µs an iteration |\n|---|---|---|")
    for (seeds, name), futures in built.items():
        try:
            outcome = f"{microseconds(*(future.result() for future in futures)):,.1f}"
        except jax.errors.JaxRuntimeError as error:
            outcome = f"failed: {str(error).splitlines()[0][:80]}"
        print(f"| {seeds} | {name} | {outcome} |", flush=True)


if __name__ == "__main__":
    main()
