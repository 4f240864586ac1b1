"""Tiny experiments and helpers that several test files share, so that each compiles once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from probes import assert_same

import jaxrl
from jaxrl import dqn, q_learning
from jaxrl.storage.tables import Tables

DQN = {
    "env": "CartPole-v1",
    "config": dqn.Config(
        network=jaxrl.MLP((8,)),
        num_envs=4,
        batch_size=8,
        buffer_size=128,
        learning_starts=16,
        replay_ratio=0.25,
        epsilon_steps=200,
        target_period=7,
    ),
    "steps": 400,
    "log_every": 50,
    "eval_episodes": 2,
    "progress": False,
}
TABULAR = {
    "env": jaxrl.make_env("CliffWalking-textbook", {"max_steps_in_episode": 20}),
    "config": q_learning.Config(learning_rate=0.5),
    "steps": 200,
    "log_every": 50,
    "log_episodes": 4,
    "eval_episodes": 2,
    "progress": False,
}


def train(experiment, **changes):
    return jaxrl.train(**{**experiment, **changes})


def assert_same_result(actual, expected):
    """Every table, and the first and last runs' states."""
    tolerance = {"check_exact": True} if jax.default_backend() == "cpu" else {"atol": 1e-2}
    for tables in zip(actual.tables, expected.tables, strict=True):
        pd.testing.assert_frame_equal(*tables, **tolerance)
    for run in expected.runs["run"].iloc[[0, -1]]:
        assert_same(actual.state(run), expected.state(run))


def waves(folder):
    return json.loads((folder / "manifest.json").read_text())["waves"]


def python(script, *arguments, **environment):
    """Start a script on the CPU. It can import these tests, and shares a compilation cache."""
    environment |= {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(Path(__file__).parent),
        "JAX_COMPILATION_CACHE_DIR": os.path.join(os.environ["XDG_CACHE_HOME"], "scripts"),
    }
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def finished(process):
    """A process's exit status, output and errors."""
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    return process.returncode, out, err


NAN = np.nan


def made_up(scores, labels=({},), **experiment):
    """A result whose runs reach half their score at step 100 and all at 200. NaN diverges."""
    scores, run = np.array(scores, float), np.arange(len(scores))
    seeds = len(scores) // len(labels)
    runs = {"run": run, "seed": run % seeds, "steps": 200, "updates": 50}
    runs |= {"final_return": scores, "diverged": np.isnan(scores)}
    returns = np.outer(np.nan_to_num(scores, nan=1e6), [0.5, 1]).ravel()
    curves = {"run": run.repeat(2), "step": np.tile([100, 200], len(run)), "train_return": returns}
    defaults = {"algorithm": "dqn", "env": "Task", "seeds": seeds, "steps": 200, "config": {}}
    manifest = {
        "experiment": defaults | {"eval_episodes": 4, "greedy": True} | experiment,
        "labels": list(labels),
        "config_source": "your config",
        "backend": "cpu",
    }
    tables = Tables(pd.DataFrame(runs), pd.DataFrame(curves), pd.DataFrame())
    return jaxrl.Result(manifest, tables, {}, None, compile_seconds=1, run_seconds=2)
