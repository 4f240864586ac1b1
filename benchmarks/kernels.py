"""What each algorithm would launch and move on an H100, counted by NVIDIA's compiler.

    python benchmarks/kernels.py [WORD ...] [--seeds 128]

It needs no card: see h100.py. Each row is one iteration of `jax.jit(jax.vmap(make_train(...)))`.
Episodes have no fixed length, so for those methods a row is one step of all environments.
"""

import argparse
import dataclasses

import h100
from contenders import jaxrl_train, untuned
from contenders.workloads import WORKLOADS

import jaxrl
from jaxrl.xla.control import BLOCK

ITERATIONS = 1_000 * BLOCK  # enough to hide the start of a run
PRESETS = {
    **dict.fromkeys(["dqn", "rainbow", "dyna", "ppo", "a2c", "pqn"], "CartPole-v1"),
    **dict.fromkeys(["q_actor_critic", "reinforce", "cem"], "CartPole-v1"),
    **dict.fromkeys(["sac", "td3"], "Pendulum-v1"),
    **dict.fromkeys(["q_learning", "sarsa", "dyna_q"], "DynaMaze-textbook"),
    "prediction": "RandomWalk-textbook",
}


def of_jaxrl(env, config, seeds):
    pace = jaxrl.make_train(env, config, 10**6).setup.pace
    steps = 10**6 if pace.varies else pace.warm_up + ITERATIONS * pace.steps
    cost = h100.cost(h100.over_seeds(jaxrl.make_train(env, config, steps), seeds))
    if not pace.varies:
        return cost.per(ITERATIONS)
    block = max(cost.open_loops[0].open_loops, key=lambda loop: loop.kernels)
    return block.add(h100.Cost(waits=1)).per(BLOCK)


def of_preset(algorithm, seeds, env=None):
    env = env or PRESETS[algorithm]
    return of_jaxrl(env, jaxrl.preset(algorithm, env).config, seeds)


def of_workload(name, seeds, ours=True):
    # An untuned ring of MinAtar's size would not fit the card, and its size changes no count.
    work = dataclasses.replace(WORKLOADS[name], buffer_size=10_000 if ours else 5_000)
    if ours:
        return of_jaxrl(work.env, jaxrl_train.make_config(work), seeds)
    steps = work.warm_up + ITERATIONS * work.num_envs * work.rollout
    run = getattr(untuned, work.algorithm)(work, steps)
    return h100.cost(h100.over_seeds(run, seeds)).per(ITERATIONS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="count only the rows that hold one of these")
    parser.add_argument("--seeds", type=int, default=128)
    flags = parser.parse_args()
    rows = {
        f"{name} workload, {'jaxrl' if ours else 'untuned'}": (of_workload, name, flags.seeds, ours)
        for name in ("cartpole", "minatar", "ppo")
        for ours in (True, False)
    }
    rows |= {f"{name} on {env}": (of_preset, name, flags.seeds) for name, env in PRESETS.items()}
    print("| work | kernels | waits for the host | kB moved for each seed |\n|---|---|---|---|")
    for label, (count, *arguments) in rows.items():
        if any(word in label for word in flags.words or [""]):
            cost = count(*arguments)
            cells = (
                f"{cost.kernels:,.1f} | {cost.waits:.2g} | {cost.moved / flags.seeds / 1e3:,.0f}"
            )
            print(f"| {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
