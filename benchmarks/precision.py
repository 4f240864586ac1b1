"""What an accelerator's rounding of matrix products does to the presets, emulated on a CPU.

    python benchmarks/precision.py [WORD ...]

Both operands of every product, forward and backward, are rounded as a GPU (TF32) or a TPU
(bfloat16) would by default. Each cell is the score over 16 seeds. For value methods, it also gives
the share of a float32 agent's greedy choices that the rounding changes, in the states it visits.
"""

import functools
import sys

import jax
import jax.numpy as jnp
from jax._src.lax.lax import _dot_general_lower
from jax.interpreters import mlir

import jaxrl
from jaxrl.runtime import programs

MANTISSA_BITS = {"float32": 23, "TF32": 10, "bfloat16": 7}
SEEDS = range(1000, 1016)
CELLS = [
    ("dqn", "CartPole-v1"),
    ("dqn", "MountainCar-v0"),
    ("dqn", "Acrobot-v1"),
    ("pqn", "CartPole-v1"),
    ("ppo", "CartPole-v1"),
    ("ppo", "Pendulum-v1"),
    ("a2c", "Acrobot-v1"),
    ("sac", "Pendulum-v1"),
    ("td3", "Pendulum-v1"),
    ("cem", "Acrobot-v1"),
]


def round_products(bits):
    """From now on, compile products with rounded operands, unless they ask for `highest`."""
    rounded = mlir.lower_fun(lambda *xs: [jax.lax.reduce_precision(x, 8, bits) for x in xs])

    def lower(context, *operands, precision, **params):
        if precision is None or jax.lax.Precision.HIGHEST not in precision:
            operands = rounded(context.replace(avals_out=context.avals_in), *operands)
        return _dot_general_lower(context, *operands, precision=precision, platform="cpu", **params)

    mlir.register_lowering(jax.lax.dot_general_p, lower, platform="cpu")
    jax.clear_caches()
    programs._compiled.cache_clear()


def visited(result, run):
    """The observations of 500 greedy steps."""
    task, policy = result.setup(run).task, result.policy(run)

    def step(envs, key):
        return task.step(key, envs, policy(key, envs.obs[0])[None])[0], envs.obs[0]

    key = jax.random.key(run)
    return jax.lax.scan(step, task.reset(key, 1), jax.random.split(key, 500))[1]


def choices(result, observations):
    q_values = jax.jit(getattr(jaxrl, result.experiment["algorithm"]).q_values)
    runs = enumerate(observations)
    return jnp.stack([q_values(result.state(i), x, result.config(i)).argmax(-1) for i, x in runs])


def main(words):
    jax.config.update("jax_default_matmul_precision", "default")  # in place of jaxrl's own choice
    print(f"| preset | {' | '.join(MANTISSA_BITS)} |\n" + "|---" * 4 + "|")
    for algorithm, env in CELLS:
        if not all(word in f"{algorithm} {env}" for word in words):
            continue
        cells, choices_made, choose = [], [], None
        for bits in MANTISSA_BITS.values():
            round_products(bits)
            result = jaxrl.train(env, algorithm, seeds=SEEDS, eval_episodes=100, progress=False)
            cells.append(str(jaxrl.stats.iqm(result.scores())))
            if algorithm in ("dqn", "pqn"):
                seen = [visited(result, run) for run in range(4)] if choose is None else None
                choose = choose or functools.partial(choices, result, seen)
                choices_made.append(choose())
                cells[-1] += f"; {(choices_made[-1] != choices_made[0]).mean():.1%} changed"
        print(f"| `{algorithm}`, {env} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
