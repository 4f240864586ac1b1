"""What sweeps cost, measured through the command line on CartPole DQN. Linux and macOS.

sweep     1,024 runs from one command: compiles, peak memory, the table and a plot
scaling   time and memory for ten times the runs, and for ten times the steps
"""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

JAXRL = [sys.executable, "-c", "import sys, jaxrl.cli.main as cli; sys.exit(cli.main())"]
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Measured(NamedTuple):
    out: str
    err: str
    wall_seconds: float
    peak_gib: float

    @property
    def run_seconds(self) -> float:
        return json.loads(self.out)["run_seconds"]


def train(flags: str, *more: str, save: bool = True, **environment: str) -> Measured:
    """Run one command in a fresh process. A folder that it saves is removed afterwards."""
    with tempfile.TemporaryDirectory() as scratch:
        out, err, folder = (Path(scratch, name) for name in ("out", "err", "run"))
        command = [*JAXRL, "train", "dqn", "--env", "CartPole-v1", *flags.split(), *more]
        command += ["--out", str(folder)] if save else []
        began = time.perf_counter()
        with out.open("w") as stdout, err.open("w") as stderr:
            child = subprocess.Popen(
                command, stdout=stdout, stderr=stderr, env=os.environ | environment
            )
            _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit(err.read_text())
        seconds, peak = time.perf_counter() - began, usage.ru_maxrss * RSS_UNIT / 2**30
        return Measured(out.read_text(), err.read_text(), seconds, peak)


def sweep(flags: argparse.Namespace) -> None:
    grid = "--sweep learning_rate=1e-4,1e-3,3e-3,3e-2 --sweep env.gravity=1.6,3.7,9.8,24.8"
    result = train(
        f"--seeds {flags.seeds} --steps {flags.steps or 20_000} {grid}",
        *("--plot", flags.plot),
        JAX_LOG_COMPILES="1",
        JAX_ENABLE_COMPILATION_CACHE="0",
    )
    compiles = collections.Counter(re.findall(r"Finished XLA compilation of (\S+)", result.err))
    print(result.out, end="")
    print(f"XLA compiles: {dict(compiles)}")
    print("One compile of an experiment is three programs: start, advance and score.")
    print(f"{result.wall_seconds:.0f} s in all, peak {result.peak_gib:.2f} GiB, plot: {flags.plot}")


def scaling(flags: argparse.Namespace) -> None:
    runs, steps = max(1, flags.seeds // 4), flags.steps or 20_000
    # Steps before learning starts are cheaper, and evaluation takes longer as agents improve.
    even = "--learning-starts 0 --eval-episodes 0 --json"
    sizes = (runs, steps), (10 * runs, steps), (runs, 10 * steps)
    # Each compiles, so that their peaks compare. A folder's fixed cost would flatter the ratios.
    results = [
        train(f"--seeds {n} --steps {length} {even}", save=False, JAX_ENABLE_COMPILATION_CACHE="0")
        for n, length in sizes
    ]
    for (n, length), result in zip(sizes, results, strict=True):
        print(
            f"{n:4} runs of {length:9,} steps: {result.run_seconds:6.2f} s "
            f"({result.run_seconds / results[0].run_seconds:.1f}x), peak {result.peak_gib:.2f} GiB"
        )


def main() -> None:
    parts = {part.__name__: part for part in (sweep, scaling)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", type=int, default=64, help="Scaling starts from a quarter.")
    parser.add_argument("--steps", type=int, help="Default: 20,000.")
    parser.add_argument("--plot", default="sweep.png", help="Where the sweep's plot goes.")
    flags = parser.parse_args()
    for name in flags.only:
        print(f"\n{name}", flush=True)
        parts[name](flags)


if __name__ == "__main__":
    main()
