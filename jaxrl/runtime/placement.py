"""Where runs go: how many share a program, on which devices, in how many waves."""

import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from jaxrl.errors import TooLargeError
from jaxrl.loops.carry import Setup
from jaxrl.runtime import memory, meshes, programs
from jaxrl.runtime.memory import GIB
from jaxrl.runtime.plan import Member, Plan, Shape
from jaxrl.runtime.programs import Programs, nbytes

FREE_SHARE = 0.8  # of free memory, leaving room for what the estimates miss
# On CPU, runs beyond one per core only wait. A wave holds more so that checkpoints stay few.
CPU_WAVE_BYTES, CPU_WAVE_RUNS_PER_CORE = 128 * 2**20, 32
PROBE_WIDTH = 32  # an accelerator's first program, whose memory is extrapolated
BYTES_PER_TABLE_CELL = 24  # float64, and the copies that joining tables makes


class Placement(NamedTuple):
    """A group's runs go in batches of `width`, and batch i uses `programs[i % len(programs)]`."""

    width: int
    wave_runs: int
    most_runs: float  # that memory could hold at once, with nothing to spare
    devices: list[Any]
    programs: list[Programs]
    compile_seconds: float


def on_cpu() -> bool:
    """Whether runs go to CPU cores rather than to accelerators."""
    return jax.local_devices()[0].platform == "cpu"


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def workers() -> int:
    """How many batches advance at once: one for each core or accelerator."""
    return cores() if on_cpu() else jax.local_device_count()


def check_fit(plan: Plan, saves: bool = False) -> None:
    """Refuse, before compiling, a run too large for a device or results too large for the host."""
    for group in plan.groups():
        setup, shape = _describe(plan, group)
        meshes.check(setup, plan.options.devices_per_run)
        stored = nbytes(programs.layout(setup, shape))
        _refuse_unless_fits(plan, setup, _on_each_device(plan, setup), stored * saves)
    kept, free = _result_bytes(plan), memory.free_on_host() * FREE_SHARE
    if kept > free:
        raise TooLargeError(
            f"The results of {len(plan.members):,} runs need about {kept / GIB:,.1f} GiB, and "
            f"{free / GIB:.1f} GiB is free.",
            "Use fewer seeds or sweep values, a smaller network, or a larger log_every.",
        )


def place(plan: Plan, group: list[Member], saves: bool = False) -> Placement:
    """Compile a group's programs, for as many runs at once as fit, in any checkpoint too."""
    began = time.perf_counter()
    setup, shape = _describe(plan, group)
    runs = math.ceil(len(group) / jax.process_count())
    devices = meshes.targets(plan.options.devices_per_run)[:runs]
    fit = _on_cores if on_cpu() or setup.task.is_outside else _on_accelerators
    width, batches, most = fit(plan, setup, runs, devices, saves)
    with ThreadPoolExecutor() as pool:
        each = list(pool.map(lambda d: programs.compiled(setup, shape, width, d), devices))
    seconds = time.perf_counter() - began
    return Placement(width, min(runs, width * batches), most / FREE_SHARE, devices, each, seconds)


def _on_cores(
    plan: Plan, setup: Setup, runs: int, devices: list[Any], saves: bool
) -> tuple[int, int, float]:
    """The width, the batches in a wave, and the most runs that fit."""
    # The width never depends on the number of runs, so neither do a run's bits.
    declared, shape = setup.algorithm.runs_per_core, plan.shape(setup)
    is_shared = declared is not None and not setup.task.is_outside  # networks are fastest alone
    width = declared(setup.task.spec, setup.config) if declared and is_shared else 1
    peak = programs.compiled(setup, shape, width, devices[0]).peak_bytes()
    stored = width * nbytes(programs.layout(setup, shape))
    _refuse_unless_fits(plan, setup, peak, stored * saves, width)
    wanted = min(CPU_WAVE_BYTES // (stored * workers()), CPU_WAVE_RUNS_PER_CORE)
    # A checkpoint copies its wave, while the next one already runs.
    batches = max(1, min(max(wanted, 1) * workers(), int(_budget(plan) // (peak + 2 * stored))))
    if plan.options.devices_per_run > 1:  # two programs on one mesh could wait for each other
        batches = min(batches, len(devices))
    if setup.task.is_outside:  # each run holds processes, for as long as its wave lasts
        batches = 1 if setup.task.is_single else min(batches if on_cpu() else runs, cores())
    return width, batches, width * max(1, _budget(plan) / (stored + stored * saves))


def _on_accelerators(
    plan: Plan, setup: Setup, runs: int, devices: list[Any], saves: bool
) -> tuple[int, int, float]:
    shape, budget, count = plan.shape(setup), _budget(plan), len(devices)
    stored, held = nbytes(programs.layout(setup, shape)), _on_each_device(plan, setup)
    # A checkpoint is on the host once, and passes through it one device's share at a time.
    copied = stored * (count + (count > 1))
    on_host = _host_budget(plan) / copied if saves else math.inf

    def even(most: float) -> int:
        """The width, up to `most`, that gives the fewest waves and equal ones."""
        waves = math.ceil(runs / (count * max(1, int(min(most, on_host, runs)))))
        return math.ceil(runs / (waves * count))

    # Working memory can be a hundred times what is stored, and only compiling tells.
    most, width = math.inf, even(min(PROBE_WIDTH, budget / held / 4))
    while True:
        try:
            compiled = programs.compiled(setup, shape, width, devices[0])
            per_run = compiled.peak_bytes() / width
            if width == 1:
                _refuse_unless_fits(plan, setup, per_run, stored * saves)
            most = min(most, budget / per_run)
            if even(most) == width:
                programs.rehearse(compiled, setup, shape, width, devices[0])
                return width, count, count * max(1, min(budget / held, on_host))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            if width == 1:
                problem = "One run exhausts the device's memory."
                raise TooLargeError(problem, _remedy(plan, setup, 3 * stored)) from error
            most = width // 2
        width = even(most)


def _on_each_device(plan: Plan, setup: Setup) -> float:
    """Bytes of one run."""
    carry, log = programs.layout(setup, plan.shape(setup))
    split, count = nbytes(meshes.split_parts(carry)), plan.options.devices_per_run
    return nbytes((carry, log)) - split + split / count


def _describe(plan: Plan, group: list[Member]) -> tuple[Setup, Shape]:
    setup = plan.setups[group[0].setting]
    return setup, plan.shape(setup)


def _result_bytes(plan: Plan) -> int:
    total = 0
    for group in plan.groups():
        setup, shape = _describe(plan, group)
        carry, log = programs.layout(setup, shape)
        cells = len(plan.points(setup)[0]) * (log.sums.shape[-1] + 8) + 4 * setup.log_episodes
        agents = (
            1 + {"last": 0, "best": 1, "all": plan.points(setup)[1].sum()}[plan.options.keep_agents]
        )
        total += len(group) * (agents * nbytes(carry.state) + cells * BYTES_PER_TABLE_CELL)
    return total


def _host_budget(plan: Plan) -> float:
    """For an accelerator's checkpoints."""
    return max(0, memory.free_on_host() * FREE_SHARE - _result_bytes(plan))


def _budget(plan: Plan) -> float:
    if plan.options.memory_gib is not None:
        return plan.options.memory_gib * GIB
    if on_cpu():
        return memory.free_on_host() * FREE_SHARE
    return min(map(memory.free_on_device, jax.local_devices())) * FREE_SHARE


def _refuse_unless_fits(plan: Plan, setup: Setup, used: float, copy: int, runs: int = 1) -> None:
    """`used` is on the device, and a checkpoint's `copy` on the host."""
    subject = "One run" if runs == 1 else f"A batch of {runs} runs"
    limits = [(subject, used, _budget(plan), "available (see memory_gib)")]
    if copy and on_cpu():
        limits.append((f"{subject}, with a checkpoint's copy,", used + copy, *limits[0][2:]))
    elif copy:
        limits.append(("A checkpoint of one run", copy, _host_budget(plan), "free on the host"))
    for what, needed, budget, where in limits:
        if needed > budget:
            sizes = f"about {needed / GIB:,.3g} GiB, and {budget / GIB:.3g} GiB is {where}"
            raise TooLargeError(f"{what} needs {sizes}.", _remedy(plan, setup, used / runs))


def _remedy(plan: Plan, setup: Setup, per_run: float) -> str:
    carry, log = programs.layout(setup, plan.shape(setup))
    remedies = {
        "Lower buffer_size.": nbytes(carry.memory),
        "Use a smaller network.": nbytes(carry.state),
        "Lower num_envs.": nbytes(carry.envs),
        "Lower the batch's size or eval_episodes.": per_run - nbytes((carry, log)),
    }
    return max(remedies, key=remedies.__getitem__)
