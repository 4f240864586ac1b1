"""What an algorithm's name alone gives on each built-in task, beside random and constant actions.

    python benchmarks/defaults.py                  # every cell, to results/defaults.json
    python benchmarks/defaults.py ppo Swimmer      # the cells whose names contain all these words
    python benchmarks/defaults.py --table          # only rewrite the table in docs/defaults.md

The actions' rows also give the random scores of the named suites.
"""

import argparse
import json
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from contenders.recording import record, replace_table

import jaxrl
from jaxrl.core.masks import uniform
from jaxrl.core.spaces import Box
from jaxrl.envs.make import env_names

HERE = Path(__file__).parent
FIRST_SEED, EVALUATIONS, EPISODES = 1_000, 5, 64
DISCRETE, CONTINUOUS = ("dqn", "ppo", "pqn"), ("ppo", "sac", "td3")
KEPT = 0.8  # of the best gain over the actions, which counts as ending near the best


class Fixed(jaxrl.RolloutConfig):
    """Of an agent that never learns."""

    choice: int = jaxrl.setting(-1, doc="Which action, or -1 for random ones.")


def constants(spec):
    """Each discrete action, or the lowest, middle and highest continuous one."""
    if isinstance(spec.action, Box):
        units = jnp.stack([jnp.full(spec.action.shape, x) for x in (-1.0, 0.0, 1.0)])
        return spec.bounded_actions.from_unit(units)
    return jnp.arange(spec.num_actions)


def without_learning(env):
    spec = jaxrl.env_spec(env)

    def act(key, state, obs, config, step=0, greedy=False):
        chosen = constants(spec)[config.choice]
        return jnp.where(config.choice < 0, uniform(key, spec, obs), chosen), None

    def update(key, state, batch, config):
        return state, {}

    jaxrl.register(jaxrl.Algorithm("fixed", Fixed, lambda *_: jnp.zeros(1), act, update))
    sweep = {"choice": list(range(-1, len(constants(spec))))}
    result = jaxrl.train(env, Fixed(), 1, sweep=sweep, eval_episodes=500, progress=False)
    random, *constant = result.runs["final_return"]
    return {"random": round(float(random), 3), "constant": round(float(max(constant)), 3)}


def learned(algorithm, env, seeds, most_steps):
    whole = jaxrl.preset(algorithm, env).steps
    steps = min(whole, most_steps or whole)
    options = {"eval_episodes": EPISODES, "eval_every": steps // EVALUATIONS, "progress": False}
    result = jaxrl.train(env, algorithm, steps, range(FIRST_SEED, FIRST_SEED + seeds), **options)
    scores = result.curves.dropna(subset="eval_return").groupby("step")["eval_return"]
    curve = [float(jaxrl.stats.iqm(x.to_numpy()).value) for _, x in scores]
    cut = {"of": whole} if steps < whole else {}
    return {"steps": steps, **cut, "seeds": seeds, "curve": np.round(curve, 3).tolist()}


def algorithms(env):
    return CONTINUOUS if isinstance(jaxrl.env_spec(env).action, Box) else DISCRETE


def cell(curve, floor):
    final, best = curve[-1], max(curve)
    if final <= floor:
        return f"**{final:.3g}**"
    return (
        f"{final:.3g}" if final - floor >= KEPT * (best - floor) else f"*{final:.3g}* ({best:.3g})"
    )


def share(run):
    return f" at {run['steps'] / run['of']:.0%}" if "of" in run else ""


def write_table():
    rows = json.loads((HERE / "results" / "defaults.json").read_text())
    names = list(dict.fromkeys(DISCRETE + CONTINUOUS))
    lines = [["task", "random", "constant", *(f"`{x}`" for x in names)], ["---"] * (3 + len(names))]
    for env in env_names():
        runs = [rows.get(f"{name} {env}") for name in names]
        if any(runs) and (actions := rows.get(f"actions {env}")):
            floors = actions["random"], actions["constant"]
            cells = (cell(run["curve"], max(floors)) + share(run) if run else "" for run in runs)
            lines.append([env, *(f"{x:.3g}" for x in floors), *cells])
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    text = re.sub(r"-?[\d.]+e\+\d+", lambda x: f"{float(x[0]):,.0f}", text)
    replace_table("defaults.md", "| task | random ", text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="Choose cells by patterns in their names.")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--most-steps", type=int, help="Stop longer runs there.")
    parser.add_argument("--table", action="store_true", help="Run nothing.")
    flags = parser.parse_args()
    if flags.table:
        return write_table()
    for env in env_names():
        for name in ("actions", *DISCRETE, *CONTINUOUS[1:]):
            if not all(re.search(word, f"{name} {env}") for word in flags.words):
                continue
            if name == "actions" or name in algorithms(env):
                size = flags.seeds, flags.most_steps
                row = without_learning(env) if name == "actions" else learned(name, env, *size)
                print(name, env, row, flush=True)
                record("defaults", {f"{name} {env}": row})
                write_table()


if __name__ == "__main__":
    main()
