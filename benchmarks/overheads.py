"""What surrounds training: start-up, progress, logs, checkpoints, evaluation, loading and plots.

python benchmarks/overheads.py                 # to results/overheads.json
python benchmarks/overheads.py suites          # each other suite, with its extra installed
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contenders.recording import record

import jaxrl
from jaxrl.bench.workloads import WORKLOADS

MAIN_JOB = "train dqn --env CartPole-v1 --seeds 32"
SUITES = {
    "brax/inverted_double_pendulum": 40_000,
    "playground/PendulumSwingup": 40_000,
    "craftax/Craftax-Classic-Symbolic-v1": 30_000,
    "jumanji/Snake-v1": 40_000,
    "pgx/2048": 100_000,
    "navix/Navix-Empty-8x8-v0": 100_000,
    "xminigrid/MiniGrid-Empty-8x8": 100_000,
    "gymnasium/Acrobot-v1": 50_000,
    "ale/Breakout": 4_096,
}


def report(name, **figures):
    shown = (f"{key} {statistics.median(x):,.3f}" for key, x in figures.items())
    print(f"{name}: {', '.join(shown)}", flush=True)
    record("overheads", {name: {key: [round(x, 4) for x in xs] for key, xs in figures.items()}})


def seconds(function, *arguments, **named):
    began = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        function(*arguments, **named)
    return time.perf_counter() - began


def command(line, cache):
    """Seconds until its first line of progress and until its end, and what it printed."""
    began, pipe = time.perf_counter(), subprocess.PIPE
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # as after an ordinary install
    words = [sys.executable, "-m", "jaxrl", *line.split()]
    with subprocess.Popen(words, env=env, stdout=pipe, stderr=pipe, text=True) as process:
        next((line for line in process.stderr if "steps/s" in line), None)
        started = time.perf_counter() - began
        printed, errors = process.communicate()
    assert process.returncode == 0, errors
    return started, time.perf_counter() - began, printed


def options(name, scratch, *arguments, **plain):
    """A run with nothing around it and with each option, taking turns. Gives a saved folder."""
    plain |= {"eval_episodes": 0, "progress": False}
    folders = (scratch / f"{name}-{i}" for i in range(100))
    ways = {
        "plain": lambda: {},
        "progress and 1,000 points": lambda: {"progress": True, "log_every": arguments[2] // 1_000},
        "a run folder": lambda: {"out": next(folders)},
        "evaluation": lambda: {"eval_episodes": 32},
    }
    times = {way: [] for way in ways}
    for turn in range(4):  # the first compiles, and two iterations are enough for that
        for way, changes in ways.items():
            steps = {} if turn else {"steps": 1_100}
            chosen = dict(zip(("env", "config", "steps"), arguments, strict=True)) | steps
            times[way].append(seconds(jaxrl.train, **chosen | plain | changes()))
    report(name, **{way: x[1:] for way, x in times.items()})
    return scratch / f"{name}-3"


def main(scratch):
    runs = [command(MAIN_JOB, scratch / "cache") for _ in range(6)]
    for name, some in {"main job, first": runs[:1], "main job, repeated": runs[1:]}.items():
        report(name, first_step=[x[0] for x in some], whole=[x[1] for x in some])

    atari = WORKLOADS["atari"]
    many = scratch / "many"
    sweep = {"learning_rate": [x / 32 for x in range(1, 33)]}
    jaxrl.train(
        "DynaMaze-textbook", "q_learning", 2_000, 128, sweep=sweep, out=many, progress=False
    )
    small = options("CartPole", scratch, "CartPole-v1", "dqn", 100_000, seeds=12)
    large = options("Atari", scratch, atari.env, atari.config, 1_400, eval_max_steps=100)
    report(
        "load an Atari agent", python=[seconds(lambda: jaxrl.load(large, env=atari.env).state())]
    )
    for name, folder in {"12 runs": small, "4,096 runs": many}.items():
        report(f"load {name}", python=[seconds(jaxrl.load, folder) for _ in range(3)])
        report(
            f"plot {name}",
            python=[seconds(lambda x: jaxrl.load(x).plot(scratch / "a.png"), folder)],
            command=[command(f"plot {folder}", scratch / "cache")[1]],
        )
        for verb in "eval", "compare":
            report(f"{verb} {name}", command=[command(f"{verb} {folder}", scratch / "cache")[1]])


def suites(scratch):
    for env, steps in SUITES.items():
        line = f"train ppo --env {env} --steps {steps} --eval-episodes 0 --json"
        started, whole, printed = command(line, scratch / "cache")
        speed = json.loads(printed)["steps_per_second"]
        report(env, first_step=[started], whole=[whole], steps_per_second=[speed])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        (suites if sys.argv[1:] == ["suites"] else main)(Path(temporary))
