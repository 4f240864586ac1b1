"""Tune an algorithm's defaults over a suite, and compare the winner with them on other tasks.

    python benchmarks/default_tuning.py ppo discrete
    python benchmarks/default_tuning.py sac continuous --trials 8 --seeds 1 --steps 30000

Each outcome goes to results/default_tuning.json. This needs the tune extra.
"""

import argparse

from contenders.recording import record
from learning import FIRST_SEED

import jaxrl

# The suite to tune on, and the tasks that play no part. The first of those has no preset.
KINDS = {
    "discrete": ("classic", ("BernoulliBandit-misc", "MetaMaze-misc", "FrozenLake-misc")),
    "continuous": ("classic-continuous", ("Reacher-misc", "PointRobot-misc")),
}


def study(algorithm, kind, trials, seeds, steps):
    suite, others = KINDS[kind]
    defaults = jaxrl.preset(algorithm, others[0], steps)
    tuning = jaxrl.tune(suite, defaults, None, trials, seeds, progress=False)
    print(tuning.summary(), flush=True)
    presets = {"defaults": defaults}
    if tuning.changes:
        presets["winner"] = jaxrl.preset(algorithm, others[0], steps, **tuning.changes)

    def scores(env, preset):
        chosen = range(FIRST_SEED, FIRST_SEED + 2 * seeds)
        return jaxrl.train(env, preset, seeds=chosen, progress=False).scores().round(3).tolist()

    finalists = tuning.finalists["score"].round(3)
    return {
        "trials": trials,
        "seeds": seeds,
        "steps": defaults.steps,
        "changes": tuning.changes,
        "suite": {"defaults": float(finalists[0]), "winner": float(finalists.max())},
        "others": {env: {k: scores(env, x) for k, x in presets.items()} for env in others},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("algorithm")
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--steps", type=int, help="Default: the defaults' own.")
    flags = parser.parse_args()
    outcome = study(**vars(flags))
    print(outcome)
    record("default_tuning", {f"{flags.algorithm} {flags.kind}": outcome})
