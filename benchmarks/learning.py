"""Train the shipped presets on seeds that played no part in tuning them, beside their targets.

    python benchmarks/learning.py                 # every cell
    python benchmarks/learning.py ppo MinAtar     # the cells whose names contain all these words

Each cell's outcome goes to results/learning.json, and the table in docs/results.md is rewritten.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from contenders.recording import record, replace_table

import jaxrl

HERE = Path(__file__).parent
FIRST_SEED = 1_000  # tuning used seeds below 100


class Cell(NamedTuple):
    algorithm: str
    env: str
    target: float
    source: str
    published_protocol: bool = False  # MinAtar's, whose published figures are training returns
    seeds: int = 32
    episodes: int = 100
    params: tuple = ()
    steps: int | None = None  # if not the preset's own
    arguments: tuple = ()

    @property
    def name(self):
        return f"{self.algorithm} {self.env}"


CLASSIC = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1", "MountainCarContinuous-v0")
ZOO = {
    "a2c": (500, -83, -111, -163, 91),
    "ppo": (None, -74, -110, -172, 88),
    "cem": (500, -83, -122, -213, 97),
}
MUJOCO = {"Hopper": (3_000, None), "Walker2d": (3_700, 100_000), "HalfCheetah": (8_600, 100_000)}
YOUNG_AND_TIAN = {"Breakout": 10, "SpaceInvaders": 44}
PGX = {"Asterix": 22, "Breakout": 50, "Freeway": 63, "Seaquest": 54, "SpaceInvaders": 145}
SOONER = {"Asterix": 1_500_000}  # the start of the preset's run
MINIMAL = (("use_minimal_action_set", True),)  # as Pgx's games have
CELLS = [
    *(
        Cell("sac", f"gymnasium/{x}-v5", y, "floor", seeds=4, episodes=10, steps=steps)
        for x, (y, steps) in MUJOCO.items()
    ),
    Cell("dqn", "Acrobot-v1", -81, "floor", seeds=16),
    Cell("dqn", "MountainCar-v0", -106, "floor", seeds=16),
    *(
        Cell(algorithm, env, score, "zoo")
        for algorithm, scores in ZOO.items()
        for env, score in zip(CLASSIC, scores, strict=True)
        if score is not None
    ),
    *(
        Cell(algorithm, "CartPole-v1", 475, "floor")
        for algorithm in ("dqn", "ppo", "reinforce", "q_actor_critic", "sarsa", "pqn")
    ),
    Cell("dyna", "CartPole-v1", 475, "floor", seeds=16),
    Cell("ppo", "Swimmer-misc", 280, "floor", seeds=16),
    Cell("sac", "MountainCarContinuous-v0", 85, "floor", seeds=4),
    Cell("reinforce", "Pendulum-v1", -250, "floor"),
    Cell("sac", "Pendulum-v1", -170, "floor"),
    Cell("td3", "Pendulum-v1", -170, "floor"),
    Cell("dyna_q", "FrozenLake-misc", 0.744, "optimum", episodes=1_000),
    *(Cell("dqn", f"{x}-MinAtar", y, "Young and Tian", True, 4) for x, y in YOUNG_AND_TIAN.items()),
    Cell("rainbow", "SpaceInvaders-MinAtar", 92, "Obando-Ceron and Castro", True, 4),
    *(
        Cell("pqn", f"{x}-MinAtar", y, "Pgx", True, 4, steps=SOONER.get(x), arguments=MINIMAL)
        for x, y in PGX.items()
    ),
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
    protocol = dict(cell.arguments, published_protocol=cell.published_protocol)
    env = jaxrl.make_env(cell.env, dict(cell.params), **protocol)
    chosen = range(FIRST_SEED, FIRST_SEED + (seeds or cell.seeds))
    episodes = 0 if cell.published_protocol else cell.episodes
    return jaxrl.train(
        env, cell.algorithm, cell.steps, chosen, eval_episodes=episodes, progress=False
    )


def training_returns(curves):
    """Each run's mean over the episodes that ended in the last twentieth of its steps."""
    ended = curves.groupby("run")["episodes"].diff().fillna(curves["episodes"])  # from a total
    last = curves.assign(ended=ended).query("step > 0.95 * step.max() and ended > 0")
    totals = (last["train_return"] * last["ended"]).groupby(last["run"]).sum()
    return (totals / last.groupby("run")["ended"].sum()).to_numpy()


def measure(cell, seeds):
    result = train(cell, seeds)
    scores = training_returns(result.curves) if cell.published_protocol else result.scores()
    actions = "greedy" if result.experiment["greedy"] else "sampled"
    iqm, low, high = map(float, jaxrl.stats.iqm(scores))
    return {
        "iqm": iqm,
        "low": low,
        "high": high,
        "seeds": len(result.runs),
        "diverged": int(result.runs["diverged"].sum()),
        "steps": result.experiment["steps"],
        "updates": result.updates,
        "actions": "training" if cell.published_protocol else actions,
        "scores": [round(float(x), 2) for x in scores],
    }


def row(cell, outcome):
    short = (cell.target - outcome["iqm"]) / abs(cell.target)
    verdict = "met" if short <= 0 else "within 5%" if short <= 0.05 else "**missed**"
    estimate = jaxrl.stats.Estimate(outcome["iqm"], outcome["low"], outcome["high"])
    columns = [
        f"`{cell.algorithm}`",
        cell.env + "".join(f", {k} {x}" for k, x in cell.params),
        f"{outcome['steps']:,}",
        f"{outcome['updates']:,}",
        f"{outcome['seeds']}"
        + (f" ({outcome['diverged']} diverged)" if outcome["diverged"] else ""),
        outcome["actions"],
        str(estimate),
        f"{cell.target:,g} ({cell.source})",
        verdict,
    ]
    return f"| {' | '.join(columns)} |"


def write_table():
    outcomes = json.loads((HERE / "results" / "learning.json").read_text())
    head = "| algorithm | environment | steps | updates | seeds | actions | return | target | |"
    rows = [row(cell, outcomes[cell.name]) for cell in CELLS if cell.name in outcomes]
    table = "\n".join([head, "|---" * 9 + "|", *rows])
    replace_table("results.md", "| algorithm | environment ", table)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="Choose cells by words in their names.")
    parser.add_argument("--without", default="", help="Leave out cells whose names contain this.")
    parser.add_argument("--seeds", type=int, help="Default: 32, or fewer for slow cells.")
    parser.add_argument("--no-save", action="store_true", help="Only print.")
    parser.add_argument("--table", action="store_true", help="Only rewrite the table.")
    flags = parser.parse_args()
    if flags.table:
        return write_table()
    cells = [cell for cell in CELLS if all(word in cell.name for word in flags.words)]
    cells = [cell for cell in cells if not (flags.without and flags.without in cell.name)]
    if not cells:
        parser.error(f"no cell matches; they are: {', '.join(cell.name for cell in CELLS)}")
    for cell in cells:
        outcome = measure(cell, flags.seeds)
        print(row(cell, outcome), flush=True)
        if not flags.no_save:
            record("learning", {cell.name: outcome})
            write_table()


if __name__ == "__main__":
    main()
