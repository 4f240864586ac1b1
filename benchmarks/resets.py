"""Craftax under jaxrl's resets, beside a reset in every environment at every step.

python benchmarks/resets.py
"""

import time

import jax
from craftax.craftax_env import make_craftax_env_from_name

import jaxrl

NAME, ENVS, STEPS = "Craftax-Classic-Symbolic-v1", 64, 400


def steps_per_second(reset, step):
    def random_step(state, key):
        action_key, key = jax.random.split(key)
        obs, state = step(key, state, jax.random.randint(action_key, (ENVS,), 0, 17))
        return state, obs.sum()

    def play(key):
        return jax.lax.scan(random_step, reset(key), jax.random.split(key, STEPS))[1]

    program, began = jax.jit(play).lower(jax.random.key(0)).compile(), time.perf_counter()
    program(jax.random.key(0)).block_until_ready()
    return ENVS * STEPS / (time.perf_counter() - began)


def main():
    task, env = jaxrl.make_env(f"craftax/{NAME}"), make_craftax_env_from_name(NAME, auto_reset=True)

    def step(key, envs, action):
        envs = task.step(key, envs, action)[0]
        return envs.obs, envs

    ours = steps_per_second(lambda key: task.reset(key, ENVS), step)
    theirs = steps_per_second(
        lambda key: jax.vmap(env.reset)(jax.random.split(key, ENVS))[1],
        lambda key, *rest: jax.vmap(env.step)(jax.random.split(key, ENVS), *rest)[:2],
    )
    print(f"{ours:,.0f} steps a second against {theirs:,.0f}: {ours / theirs:.1f}x")


if __name__ == "__main__":
    main()
