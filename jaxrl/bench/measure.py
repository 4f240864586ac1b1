"""The measurements. Each is warmed up, waits for the device, and is repeated."""

import dataclasses
import itertools
import platform
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.bench.workloads import WORKLOADS, Workload, matrix_flops
from jaxrl.envs.adapt import make_task
from jaxrl.experiment import single
from jaxrl.experiment.planning import make_plan
from jaxrl.loops.setups import make_setup
from jaxrl.loops.whole import Run
from jaxrl.runtime import placement, programs
from jaxrl.runtime.plan import Plan
from jaxrl.runtime.progress import Progress
from jaxrl.storage import folder
from jaxrl.xla.compiling import jit

FORMAT = 2
SOLVED = 475  # CartPole's threshold
ENV_COUNTS = (1, 64, 4_096)
PHASES = ("stepping", "acting", "replay", "update")  # a rollout's storage counts as replay

Spread = dict[str, float]


def measure(
    names: list[str], repeats: int, scale: float, say: Callable[[str], None]
) -> dict[str, Any]:
    """The whole report. `scale` multiplies the length of each timed run."""
    cores = placement.workers()
    report: dict[str, Any] = {
        "format": FORMAT,
        **folder.machine(),
        "workers": cores,
        "repeats": repeats,
    }
    if placement.on_cpu():  # JAX calls every processor "cpu"
        report["device"] = processor()
    say("the matrix peak")
    report |= {"peak_flops": matrix_peak(repeats), "throughput": [], "phases": {}}
    for name in names:
        work = WORKLOADS[name]
        work = work._replace(iterations=max(1, int(work.iterations * scale)))
        # Each core takes its runs in turn, so more seeds than cores change nothing.
        seed_counts = sorted({1, cores}) if placement.on_cpu() else work.gpu_seeds
        rows = [(work, seeds) for seeds in seed_counts]
        if name == "cartpole":
            rows += [(work.with_envs(count), 1) for count in ENV_COUNTS]
        for sized, seeds in rows:
            say(f"{name}, {seeds} seeds of {sized.config.num_envs} environments")
            report["throughput"].append({"workload": name, **throughput(sized, seeds, repeats)})
        say(f"{name}, the parts of an iteration")
        report["phases"][name] = phases(work, repeats)
    say("the time to solve CartPole")
    return report | {"solve": time_to_solve(repeats)}


def processor() -> str:
    """The CPU's name."""
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.processor()


def throughput(work: Workload, seeds: int, repeats: int) -> dict[str, Any]:
    """Speed and memory through `train`, once each run has started and warmed up."""
    # An accelerator's run takes longer with more seeds, so it is shortened to match.
    shorter = 1 if placement.on_cpu() else max(1, seeds // 256)
    plan = planned(work._replace(iterations=work.iterations // shorter), seeds)
    timed = [steady_speed(plan) for _ in range(repeats)]
    setup = plan.setups[0]
    iterations = [speed / setup.pace.steps for speed, _ in timed]
    placed = placement.place(plan, plan.members)
    return {
        "seeds": seeds,
        "num_envs": work.config.num_envs,
        "compile_seconds": timed[0][1],
        "steps_per_second": _spread([speed for speed, _ in timed]),
        "updates_per_second": _spread([x * work.config.updates_per_call for x in iterations]),
        "flops": matrix_flops(setup.task.spec, work.config) * statistics.median(iterations),
        "peak_bytes": placed.programs[0].peak_bytes() * -(-placed.wave_runs // placed.width),
    }


def planned(work: Workload, seeds: int) -> Plan:
    """The workload's runs, with two more iterations, since the first is not timed."""
    pace = make_setup(make_task(work.env), work.config).pace
    steps = pace.warm_up + pace.steps * (work.iterations + 2)
    return make_plan(work.env, work.config, seeds, steps=steps, eval_episodes=0)


def steady_speed(plan: Plan) -> tuple[float, float]:
    """Steps a second from each wave's first report to its last, and the seconds of compiling."""
    marks: list[tuple[float, Progress]] = []
    result = single.start(plan, None, False, lambda now: marks.append((time.perf_counter(), now)))
    pairs = [pair for pair in itertools.pairwise(marks) if not pair[0][1].finished]
    taken = sum(after.steps_done - before.steps_done for (_, before), (_, after) in pairs)
    return taken / sum(end - start for (start, _), (end, _) in pairs), result.compile_seconds


def phases(work: Workload, repeats: int) -> dict[str, float]:
    """Seconds that each part adds to one run's iteration, found by leaving out the later parts."""
    setup = make_setup(make_task(work.env), work.config)

    def act_at_random(key: jax.Array, state: Any, obs: Any, config: Any, **_: Any) -> Any:
        return state.spec.action.sample(key, config.num_envs), None

    def ignore(key: jax.Array, state: Any, batch: Any, config: Any) -> Any:
        return state, {}  # the compiler then drops the whole ring

    def read(key: jax.Array, state: Any, batch: Any, config: Any) -> Any:
        return state, {"total": optax.tree.sum(jax.tree.map(jnp.float32, batch))}

    stand_ins: list[Any] = [
        {"act": act_at_random, "update": ignore},
        {"update": ignore},
        {"update": read},
        {},
    ]
    steps = setup.pace.warm_up + setup.pace.steps * work.iterations
    key, init = programs.seed_key(0), Run(setup, steps).init
    shapes = jax.eval_shape(init, key)

    def lowered(functions: Any) -> Any:
        run = Run(setup.replace(algorithm=dataclasses.replace(setup.algorithm, **functions)), steps)
        return jit(lambda carry: run.advance(carry, work.iterations)[1]).lower(shapes)

    with ThreadPoolExecutor() as pool:  # all are compiled before any is timed
        start = pool.submit(jit(init).lower(key).compile)
        compiled = [pool.submit(lowered(functions).compile) for functions in stand_ins]
    carry = start.result()(key)
    totals = [statistics.median(_times(x.result(), carry, repeats)) for x in compiled]
    added = np.diff(np.maximum.accumulate([0, *totals])) / work.iterations
    return dict(zip(PHASES, added.tolist(), strict=True))


def time_to_solve(repeats: int) -> dict[str, Any]:
    """Seconds until one seed of DQN's CartPole preset first evaluates at the threshold."""

    def solve(seed: int) -> float:
        began, times = time.perf_counter(), []

        def watch(progress: Progress) -> None:
            if (progress.curves["eval_return"] >= SOLVED).any():
                times.append(time.perf_counter() - began)

        single.train(
            "CartPole-v1", "dqn", seeds=[seed], eval_every=2_500, progress=False, callback=watch
        )
        return min(times, default=np.inf)

    solve(0)
    solved = [seconds for seconds in map(solve, range(repeats)) if np.isfinite(seconds)]
    return {
        "threshold": SOLVED,
        "solved": len(solved),
        "seconds": _spread(solved) if solved else None,
    }


def matrix_peak(repeats: int) -> float:
    """FLOP/s of one large float32 product on each device, at the precision that training uses."""
    side = 2_048 if placement.on_cpu() else 8_192
    matrix = jnp.asarray(np.random.default_rng(0).random((side, side), np.float32))
    devices = 1 if placement.on_cpu() else placement.workers()  # one CPU product uses every core
    return devices * 2 * side**3 / min(_times(jax.jit(lambda x: x @ x), matrix, 2 * repeats))


def _times(program: Callable[[Any], Any], argument: Any, repeats: int) -> list[float]:
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(program(argument))
        times.append(time.perf_counter() - began)
    return times[1:]


def _spread(values: list[float]) -> Spread:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}
