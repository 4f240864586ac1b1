"""How DQN's speed follows its sizes, to show that no setting falls off a cliff."""

import os
import subprocess
import sys
import tempfile
import time

import jax

import jaxrl
from jaxrl import dqn
from jaxrl.bench.workloads import WORKLOADS

ENV, CONFIG, _ = WORKLOADS["cartpole"]
SIZES = {
    "the standard workload": {},
    "buffer of 1,000,000": {"buffer_size": 10**6},
    "prioritized, buffer of 10,000": {"prioritized": True},
    "prioritized, buffer of 1,000,000": {"prioritized": True, "buffer_size": 10**6},
    "width 32": {"network": jaxrl.MLP((32, 32))},
    "width 512": {"network": jaxrl.MLP((512, 512))},
    "width 512, bfloat16": {"network": jaxrl.MLP((512, 512), bfloat16=True)},
}


def microseconds_an_iteration(config):
    steps = 4_000 if config.network.hidden[0] > 200 else 40_000
    runs = [jaxrl.train(ENV, config, steps, eval_episodes=0, progress=False) for _ in range(3)]
    return min(1e6 * run.run_seconds / run.updates for run in runs)


def microseconds_a_bare_update(calls=2_000):
    spec, key = jaxrl.env_spec(ENV), jax.random.key(0)
    obs, no = jax.random.normal(key, (128, 4)), jax.numpy.zeros(128, bool)
    batch = jaxrl.Transition(obs, no.astype(int), obs[:, 0], obs[::-1], no, no)
    update = jaxrl.jit(
        lambda state, batch: dqn.update(key, state, batch, CONFIG)[0], donate_argnums=0
    )
    state = jax.block_until_ready(update(jax.jit(lambda: dqn.init(key, spec, CONFIG))(), batch))
    began = time.perf_counter()
    for _ in range(calls):
        state = update(state, batch)
    jax.block_until_ready(state)
    return 1e6 * (time.perf_counter() - began) / calls


def time_the_main_command():
    command = [sys.executable, "-m", "jaxrl", "train", "dqn", "--env", ENV, "--seeds", "32"]
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first", "repeated"):
            began, pipe = time.perf_counter(), subprocess.PIPE
            env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            with subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True) as process:
                process.stderr.readline()  # the first line of progress
                started = time.perf_counter() - began
                speed = process.communicate()[0].splitlines()[-1]
            total = time.perf_counter() - began
            print(
                f"{name} command: first step after {started:.1f} s, {total:.1f} s in all; {speed}"
            )


if __name__ == "__main__":
    for name, changes in SIZES.items():
        print(
            f"{name}: {microseconds_an_iteration(CONFIG.replace(**changes)):,.0f} µs an iteration"
        )
    print(f"one call of a jitted update: {microseconds_a_bare_update():,.0f} µs")
    time_the_main_command()
