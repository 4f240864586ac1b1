"""How a run starts and advances, as pure functions of its `Setup`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.algorithms.parts.contract import cut_episodes
from jaxrl.core.environment import strong
from jaxrl.errors import InputError
from jaxrl.loops import log as logs
from jaxrl.loops.actor import Actor
from jaxrl.loops.carry import AGENT, ITERATIONS, RESET, START, Carry, Report, Setup, count, stream
from jaxrl.loops.log import Log
from jaxrl.loops.setups import shapes
from jaxrl.replay.ring import Ring
from jaxrl.xla.control import recorded, shared, times


@functools.partial(jax.jit, inline=True)
def init(setup: Setup, key: jax.Array, state: Any = None) -> Carry:
    """A run's first carry."""
    algorithm, task, config = setup.algorithm, setup.task, setup.config
    fresh = strong(algorithm.init(stream(key, AGENT), task.spec, config))
    state = fresh if state is None else cut_episodes(_fitting(strong(state), fresh))
    state = algorithm.restart(state)
    envs, zero = Actor(setup, state).reset(stream(key, RESET), config.num_envs), jnp.int32(0)
    history = strong(jnp.full((setup.log_episodes, 2), jnp.nan)) if setup.log_episodes else None
    unlogged = jnp.zeros(3 + len(task.logged))
    carry = Carry(state, envs, None, key, zero, zero, zero, zero, unlogged, history)
    return setup.loop.start(stream(key, START), carry, setup)


def begin_log(setup: Setup, carry: Carry, ends: Any) -> tuple[Carry, Log]:
    """An empty log whose points end at the steps `ends`."""
    _, report = _iterate.eval_shape(setup, carry, carry.key)
    return logs.begin(carry, ends, tuple(report.metrics), setup.task.logged)


def advance(setup: Setup, carry: Carry, log: Log, iterations: Any) -> tuple[Carry, Log]:
    """Run and log `iterations`. With a static count this is a `scan`, and differentiable."""
    return times(iterations, _iteration(setup, carry.key), _record, (carry, log))


def advance_to(setup: Setup, carry: Carry, log: Log, start: Any, stop: Any) -> tuple[Carry, Log]:
    """Take a run from step `start` to step `stop`, or less than an iteration past it."""
    log = log.replace(ends=shared(log.ends))
    if setup.pace.varies:
        body = recorded(_iteration(setup, carry.key), _record)
        return jax.lax.while_loop(lambda progress: progress[0].step < stop, body, (carry, log))
    # The runs of a `vmap` are in step here. Knowing that, it neither masks nor scatters.
    iteration, step = shared((carry.iteration, carry.step))
    carry = carry.replace(iteration=iteration, step=step)
    if isinstance(ring := carry.memory, Ring):
        cursor, filled = shared(ring.cursor), ring.filled if ring.stores else shared(ring.filled)
        carry = carry.replace(memory=ring.replace(cursor=cursor, filled=filled))
    return advance(setup, carry, log, setup.iterations(stop) - setup.iterations(start))


def advance_outside(setup: Setup, carry: Carry, log: Log, start: Any, stop: Any) -> Any:
    """`advance_to`, but an environment's error ends it, and that iteration leaves the ring."""

    def goes_on(progress: tuple[Carry, Log]) -> jax.Array:
        return (progress[0].step < stop) & ~setup.task.has_failed(progress[0].envs.state)

    body = recorded(_iteration(setup, carry.key), _record)
    carry, log = jax.lax.while_loop(goes_on, body, (carry, log))
    if isinstance(ring := carry.memory, Ring):  # the next iteration will overwrite those rows
        rows = setup.task.has_failed(carry.envs.state) * (setup.pace.steps // ring.num_envs)
        cursor, filled = (ring.cursor - rows) % ring.rows, jnp.maximum(ring.filled - rows, 0)
        carry = carry.replace(memory=ring.replace(cursor=cursor, filled=filled))
    return carry, log


def with_fresh_episodes(setup: Setup, carry: Carry) -> Carry:
    """A run whose environments were lost, with new ones that continue no stored episode."""
    key, start_key = jax.random.split(stream(carry.key, RESET, carry.step + 1))
    state = cut_episodes(carry.state)
    envs = Actor(setup, state).reset(key, setup.config.num_envs)
    return setup.loop.restart(start_key, carry.replace(state=state, envs=envs), setup)


def _fitting(state: Any, fresh: Any) -> Any:
    if jax.tree.flatten(shapes(state)) != jax.tree.flatten(shapes(fresh)):
        raise InputError("state does not fit this run: its spec, network or optimizer differs.")
    return state


def _iteration(setup: Setup, run_key: jax.Array) -> Any:
    key = stream(run_key, ITERATIONS)

    def body(progress: tuple[Carry, Log], _: Any) -> tuple[tuple[Carry, Log], Any]:
        carry, report = _iterate(setup, progress[0], key)
        return (carry, progress[1]), (carry.step, report)

    return body


def _record(progress: tuple[Carry, Log], outputs: Any, real: Any) -> tuple[Carry, Log]:
    steps, reports = outputs
    carry, totals = count(progress[0], reports, real)
    return carry, logs.add(progress[1], steps, totals, reports, real)


@functools.partial(jax.jit, inline=True)  # so that `begin_log` and `advance` share one trace
def _iterate(setup: Setup, carry: Carry, key: jax.Array) -> tuple[Carry, Report]:
    key = jax.random.fold_in(key, carry.iteration)
    carry, report = setup.loop.iterate(key, carry, setup)
    return carry.replace(iteration=carry.iteration + 1, step=carry.step + report.steps), report
