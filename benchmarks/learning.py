"""Train the shipped presets on seeds that played no part in tuning them, beside their targets.

    python benchmarks/learning.py                 # every cell
    python benchmarks/learning.py ppo MinAtar     # the cells whose names contain all these words

Each cell's outcome goes to results/learning.json, and the table in docs/results.md is rewritten.
"""

import argparse
import json
import re
from pathlib import Path
from typing import NamedTuple

import jax

import jaxrl

HERE = Path(__file__).parent
FIRST_SEED = 1_000  # tuning used seeds below 100


class Cell(NamedTuple):
    algorithm: str
    env: str
    published: float
    source: str
    published_protocol: bool = False
    seeds: int = 32
    episodes: int = 100
    params: tuple = ()

    @property
    def name(self):
        return f"{self.algorithm} {self.env}"


CLASSIC = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1", "MountainCarContinuous-v0")
ZOO = {
    "dqn": (500, -77, -101),
    "a2c": (500, -83, -111, -163, 91),
    "ppo": (500, -74, -110, -172, 88),
    "cem": (500, -83, -122, -213, 97),
}
YOUNG_AND_TIAN = {"Breakout": 10, "SpaceInvaders": 44}
RAINBOW = {"SpaceInvaders": 92}
GYMNAX_BLINES = {"Asterix": 15, "Breakout": 28, "Freeway": 58, "SpaceInvaders": 131}
CELLS = [
    *(
        Cell(algorithm, env, score, "zoo")
        for algorithm, scores in ZOO.items()
        for env, score in zip(CLASSIC, scores, strict=False)
    ),
    *(
        Cell(algorithm, "CartPole-v1", 475, "floor")
        for algorithm in ("reinforce", "q_actor_critic", "sarsa", "pqn", "dyna")
    ),
    Cell("reinforce", "Pendulum-v1", -250, "floor"),
    Cell("sac", "Pendulum-v1", -170, "floor"),
    Cell("td3", "Pendulum-v1", -170, "floor"),
    Cell("dyna_q", "FrozenLake-misc", 0.744, "optimum", episodes=1_000),
    *(Cell("dqn", f"{game}-MinAtar", x, "YT", True, 4) for game, x in YOUNG_AND_TIAN.items()),
    *(Cell("rainbow", f"{game}-MinAtar", x, "OC", True, 4) for game, x in RAINBOW.items()),
    *(Cell("pqn", f"{game}-MinAtar", x, "blines", seeds=4) for game, x in GYMNAX_BLINES.items()),
    *(Cell(name, "CartPoleNoVel-v1", 475, "floor", seeds=16) for name in ("ppo", "pqn", "dqn")),
    Cell("ppo", "PendulumNoVel-v1", -218, "zoo, LSTM", seeds=16),
    Cell("ppo", "MemoryChain-bsuite", 0.9, "floor", seeds=16, params=(("memory_length", 100),)),
    Cell("ppo", "brax/inverted_pendulum", 1_000, "optimum", seeds=16, episodes=32),
    Cell("ppo", "playground/CartpoleBalance", 990, "floor", seeds=16, episodes=32),
    Cell("sac", "playground/CartpoleSwingup", 850, "floor", seeds=4, episodes=32),
    *(Cell(name, "jumanji/Game2048-v1", 2_172, "twice random", seeds=4) for name in ("ppo", "dqn")),
    Cell("ppo", "navix/Navix-DoorKey-5x5-v0", 0.95, "floor", seeds=16),
    Cell("ppo", "gymnasium/LunarLander-v3", 242, "zoo", seeds=16),
    Cell("dqn", "gymnasium/LunarLander-v3", 200, "floor", seeds=16),
    Cell("pqn", "ale/Pong", 15, "floor", seeds=1, episodes=32),
]


def train(cell, seeds):
    env = jaxrl.make_env(cell.env, dict(cell.params), published_protocol=cell.published_protocol)
    chosen = range(FIRST_SEED, FIRST_SEED + (seeds or cell.seeds))
    return jaxrl.train(env, cell.algorithm, seeds=chosen, eval_episodes=cell.episodes)


def measure(cell, seeds):
    result = train(cell, seeds)
    iqm, low, high = map(float, jaxrl.stats.iqm(result.scores()))
    return {
        "iqm": iqm,
        "low": low,
        "high": high,
        "seeds": len(result.runs),
        "diverged": int(result.runs["diverged"].sum()),
        "steps": result.experiment["steps"],
        "updates": result.updates,
        "greedy": result.experiment["greedy"],
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
    }


def row(cell, outcome):
    short = (cell.published - outcome["iqm"]) / abs(cell.published)
    verdict = "met" if short <= 0 else "within 5%" if short <= 0.05 else "**missed**"
    estimate = jaxrl.stats.Estimate(outcome["iqm"], outcome["low"], outcome["high"])
    columns = [
        f"`{cell.algorithm}`",
        cell.env
        + (", published protocol" if cell.published_protocol else "")
        + "".join(f", {k} {x}" for k, x in cell.params),
        f"{outcome['steps']:,}",
        f"{outcome['updates']:,}",
        f"{outcome['seeds']}"
        + (f" ({outcome['diverged']} diverged)" if outcome["diverged"] else ""),
        "greedy" if outcome["greedy"] else "sampled",
        str(estimate),
        f"{cell.published:g} ({cell.source})",
        verdict,
    ]
    return f"| {' | '.join(columns)} |"


def save(outcomes, path):
    """Merge new outcomes into the record, and rewrite the table from it."""
    outcomes = (json.loads(path.read_text()) if path.exists() else {}) | outcomes
    path.write_text(json.dumps(outcomes, indent=1, sort_keys=True) + "\n")
    head = "| algorithm | environment | steps | updates | seeds | actions | return | target | |"
    rows = [row(cell, outcomes[cell.name]) for cell in CELLS if cell.name in outcomes]
    table, page = "\n".join([head, "|---" * 9 + "|", *rows]), HERE.parent / "docs" / "results.md"
    page.write_text(re.sub(r"\| algorithm \| environment .*(\n\|.*)*", table, page.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="Choose cells by words in their names.")
    parser.add_argument("--without", default="", help="Leave out cells whose names contain this.")
    parser.add_argument("--seeds", type=int, help="Default: 32, or fewer for slow cells.")
    parser.add_argument("--no-save", action="store_true", help="Only print.")
    flags = parser.parse_args()
    cells = [cell for cell in CELLS if all(word in cell.name for word in flags.words)]
    cells = [cell for cell in cells if not (flags.without and flags.without in cell.name)]
    if not cells:
        parser.error(f"no cell matches; they are: {', '.join(cell.name for cell in CELLS)}")
    for cell in cells:
        outcome = measure(cell, flags.seeds)
        print(row(cell, outcome), flush=True)
        if not flags.no_save:
            save({cell.name: outcome}, HERE / "results" / "learning.json")


if __name__ == "__main__":
    main()
