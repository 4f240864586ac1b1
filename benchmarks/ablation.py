"""SAC's MuJoCo preset with one part changed at a time.

    python benchmarks/ablation.py                   # every row, to results/ablation.json
    python benchmarks/ablation.py decay --seeds 8   # the rows whose names contain this

Runs are shorter than the preset's, and the learning rate decays over their length.
"""

import argparse
import json
from pathlib import Path

import flax.linen as nn
from contenders.recording import record, replace_table
from learning import FIRST_SEED

import jaxrl
from jaxrl.networks.layers import Dense, LayerNorm, relu
from jaxrl.networks.torsos import flatten

ENV, STEPS = "gymnasium/HalfCheetah-v5", 25_000


class Residual(nn.Module):
    """One pre-normalized block, with about as many weights as the preset's critic."""

    width: int = 192

    @nn.compact
    def __call__(self, obs):
        x = Dense(self.width)(flatten(obs))
        return LayerNorm()(x + Dense(self.width)(relu(Dense(self.width)(LayerNorm()(x)))))


CHANGES = {
    "none": {},
    "scalar critics": {"head": "scalar"},
    "the actor at every update": {"policy_delay": 1},
    "no weight decay": {"weight_decay": None},
    "residual critics": {"critic_network": Residual()},
}


def measure(changes, seeds):
    preset = jaxrl.preset("sac", ENV, STEPS, decay_steps=STEPS * 11 // 10, **changes)
    chosen = range(FIRST_SEED, FIRST_SEED + seeds)
    result = jaxrl.train(ENV, preset, seeds=chosen, eval_episodes=5, progress=False)
    return {"scores": [round(float(x)) for x in result.scores()]}


def write_table():
    rows = json.loads((Path(__file__).parent / "results" / "ablation.json").read_text())
    lines = ["| change to the preset | mean | each seed |", "|---|---|---|"]
    for name in (name for name in CHANGES if name in rows):
        scores = rows[name]["scores"]
        each = "; ".join(f"{x:,}" for x in scores)
        lines.append(f"| {name} | {sum(scores) / len(scores):,.0f} | {each} |")
    replace_table("defaults.md", "| change to the preset ", "\n".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("word", nargs="?", default="", help="Choose rows by their names.")
    parser.add_argument("--seeds", type=int, default=6)
    flags = parser.parse_args()
    for name in (name for name in CHANGES if flags.word in name):
        row = measure(CHANGES[name], flags.seeds)
        print(name, row, flush=True)
        record("ablation", {name: row})
        write_table()
