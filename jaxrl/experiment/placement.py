"""Where runs go: how many share a program, on which devices, in how many waves."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import joblib
import psutil

from jaxrl.errors import InputError
from jaxrl.experiment import programs
from jaxrl.experiment.plan import Member, Plan, Shape
from jaxrl.experiment.programs import Programs, nbytes
from jaxrl.loops.carry import Setup

GIB = 2**30
FREE_SHARE = 0.8  # of a device's free memory, leaving room for what the estimate misses
# On CPU, runs beyond one per core only wait. A wave holds more so that checkpoints stay few.
CPU_WAVE_BYTES, CPU_WAVE_RUNS_PER_CORE = 128 * 2**20, 32
BYTES_PER_TABLE_CELL = 24  # float64, and the copies that joining tables makes


class Placement(NamedTuple):
    """A group's runs go in batches of `width`, and batch i uses `programs[i % len(programs)]`."""

    width: int
    wave_runs: int
    devices: list[Any]
    programs: list[Programs]
    compile_seconds: float


def on_cpu() -> bool:
    """Whether runs go to CPU cores rather than to accelerators."""
    return jax.local_devices()[0].platform == "cpu"


def workers() -> int:
    """How many batches advance at once: one for each core or accelerator."""
    return joblib.cpu_count() if on_cpu() else jax.local_device_count()


def check_fit(plan: Plan) -> None:
    """Refuse, before compiling, a run too large for a device or results too large for the host."""
    kept = 0
    for group in plan.groups():
        setup, shape = _describe(plan, group)
        carry, log = programs.layout(setup, shape)
        _refuse_unless_fits(plan, setup, shape, nbytes((carry, log)))
        cells = len(plan.points(setup)[0]) * (log.sums.shape[-1] + 8)
        kept += len(group) * (nbytes(carry.state) + cells * BYTES_PER_TABLE_CELL)
    free = psutil.virtual_memory().available * FREE_SHARE
    if kept > free:
        raise InputError(
            f"The results of {len(plan.members):,} runs need about {kept / GIB:,.1f} GiB, and "
            f"{free / GIB:.1f} GiB is free. Use fewer seeds or sweep values, a smaller network, "
            "or a larger log_every."
        )


def place(plan: Plan, group: list[Member]) -> Placement:
    """Compile a group's programs, for as many runs at once as fit."""
    began = time.perf_counter()
    setup, shape = _describe(plan, group)
    budget, stored = _budget(plan), nbytes(programs.layout(setup, shape))
    runs = math.ceil(len(group) / jax.process_count())
    devices = jax.local_devices()[:runs]
    if on_cpu():
        # The width never depends on the number of runs, so neither do a run's bits.
        width = setup.config.runs_per_core(setup.task.spec)
        peak = programs.compiled(setup, shape, width, devices[0]).peak_bytes()
        _refuse_unless_fits(plan, setup, shape, peak, width)
        wanted = min(CPU_WAVE_BYTES // (stored * width * workers()), CPU_WAVE_RUNS_PER_CORE)
        # A checkpoint copies its wave, while the next one already runs.
        batches = max(
            1, min(max(wanted, 1) * workers(), int(budget // (peak + 2 * stored * width)))
        )
    else:
        batches, per_run = len(devices), 1.25 * stored
        while True:
            fit = max(1, int(budget // per_run))
            width = math.ceil(runs / (math.ceil(runs / (fit * batches)) * batches))  # even waves
            peak = programs.compiled(setup, shape, width, devices[0]).peak_bytes()
            if peak <= budget:
                break
            _refuse_unless_fits(plan, setup, shape, peak / width)
            per_run = max(per_run, peak / width) * 1.05
    with ThreadPoolExecutor() as pool:
        each = list(pool.map(lambda d: programs.compiled(setup, shape, width, d), devices))
    return Placement(width, min(runs, width * batches), devices, each, time.perf_counter() - began)


def _describe(plan: Plan, group: list[Member]) -> tuple[Setup, Shape]:
    setup = plan.setups[group[0].setting]
    return setup, plan.shape(setup)


def _budget(plan: Plan) -> float:
    if plan.options.memory_gib is not None:
        return plan.options.memory_gib * GIB
    if on_cpu():
        return psutil.virtual_memory().available * FREE_SHARE
    stats = [device.memory_stats() for device in jax.local_devices()]
    return min(one["bytes_limit"] - one["bytes_in_use"] for one in stats) * FREE_SHARE


def _refuse_unless_fits(
    plan: Plan, setup: Setup, shape: Shape, needed: float, runs: int = 1
) -> None:
    if needed <= _budget(plan):
        return
    carry, log = programs.layout(setup, shape)
    remedies = {
        "Lower buffer_size": nbytes(carry.memory),
        "Use a smaller network": nbytes(carry.state),
        "Lower num_envs": nbytes(carry.envs),
        "Raise log_every": nbytes(log),
        "Lower the batch's size or eval_episodes": needed / runs - nbytes((carry, log)),
    }
    subject = "One run" if runs == 1 else f"A batch of {runs} runs"
    raise InputError(
        f"{subject} needs about {needed / GIB:,.3g} GiB, and {_budget(plan) / GIB:.3g} GiB is "
        f"available (see memory_gib). {max(remedies, key=remedies.__getitem__)}."
    )
