"""The compiled programs that train a batch of runs on one device, or on one mesh."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.settings import checked_number, is_traced
from jaxrl.errors import InputError
from jaxrl.loops import run
from jaxrl.loops.carry import EVALUATION, Carry, Setup, stream
from jaxrl.loops.evaluation import evaluate
from jaxrl.loops.log import Log
from jaxrl.runtime import meshes
from jaxrl.runtime.plan import Shape, signature
from jaxrl.xla import spreading
from jaxrl.xla.compiling import jit
from jaxrl.xla.platforms import tracing_for


def seed_key(seed: Any) -> jax.Array:
    """The key that `train` gives a seed's run. Philox is cheaper on CPU than JAX's default."""
    if isinstance(seed, jax.Array) and not jnp.issubdtype(seed.dtype, jnp.integer):
        raise InputError(f"seed must be a whole number, not {seed.dtype}.")
    if not is_traced(seed):
        seed = checked_number("seed", seed, int, low=0, high=2**32 - 1)
    return jax.random.key(jnp.uint32(seed), impl="philox4x32")


class Programs(NamedTuple):
    """Each takes arguments with a leading axis of runs, and then ones that all runs share."""

    start: Any  # (setups, seeds, states or None), ends -> carries, logs
    advance: Any  # (setups, carries, logs), from step, to step -> carries, logs
    score: Any  # (setups, carries), max_steps -> scores
    reopen: Any  # (setups, carries) -> carries with fresh episodes, for a task outside JAX

    def peak_bytes(self) -> int:
        """The most memory that one of the programs needs."""
        sizes = [program.memory_analysis() for program in self if program is not None]
        return max(
            size.argument_size_in_bytes
            + size.output_size_in_bytes
            + size.temp_size_in_bytes
            - size.alias_size_in_bytes
            for size in sizes
        )


def nbytes(tree: Any) -> int:
    """The size of a pytree of arrays, or of their shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def layout(setup: Setup, shape: Shape) -> tuple[Carry, Log]:
    """The shapes of one run's carry and log, found without compiling."""
    return _layout(signature(setup), shape, jax.local_devices()[0].platform)


def compiled(setup: Setup, shape: Shape, width: int, device: Any) -> Programs:
    """Programs for `width` runs. A repeated request neither traces nor compiles again."""
    return _compiled(signature(setup), shape, width, device)


def rehearse(programs: Programs, setup: Setup, shape: Shape, width: int, device: Any) -> None:
    """Run each program briefly, so that a lack of memory shows before waves are fixed."""
    setups, seeds = meshes.put(device, (stacked([setup] * width), np.zeros(width, np.uint32)))
    like = layout(setup, shape)[0].state if shape.is_warm else None
    states = meshes.put(device, jax.tree.map(lambda x: jnp.zeros((width, *x.shape), x.dtype), like))
    carry, log = programs.start(setups, seeds, states, np.zeros(shape.points, np.int32))
    first = np.int32(setup.pace.warm_up)
    carry, log = programs.advance(setups, carry, log, first, first + np.int32(1))
    jax.block_until_ready((log, programs.score and programs.score(setups, carry, np.int32(1))))


def stacked(setups: list[Setup]) -> Setup:
    """Setups that share a program, as its argument."""
    return jax.tree.map(lambda *xs: np.asarray(xs, jax.dtypes.result_type(xs[0])), *setups)


@functools.partial(jax.jit, inline=True)  # so that `layout` and `compiled` share one trace
def _start(setup: Setup, seed: jax.Array, state: Any, ends: jax.Array) -> tuple[Carry, Log]:
    return run.begin_log(setup, run.init(setup, seed_key(seed), state), ends)


def _score(shape: Shape, setup: Setup, carry: Carry, max_steps: Any) -> dict[str, jax.Array]:
    key = stream(carry.key, EVALUATION, carry.step)
    episodes, greedy = shape.eval_episodes, shape.greedy
    return evaluate(key, setup, carry.state, carry.step, episodes, max_steps, greedy)


def _abstract(setup_signature: Any) -> Setup:
    structure, leaves = setup_signature
    return jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves])


_SEED, _STEP = jax.ShapeDtypeStruct((), np.uint32), jax.ShapeDtypeStruct((), np.int32)


@functools.lru_cache(maxsize=256)
def _layout(setup_signature: Any, shape: Shape, platform: str) -> tuple[Carry, Log]:
    ends = jax.ShapeDtypeStruct((shape.points,), np.int32)
    with tracing_for(platform):
        return _start.eval_shape(_abstract(setup_signature), _SEED, None, ends)


@functools.lru_cache(maxsize=64)
def _compiled(setup_signature: Any, shape: Shape, width: int, device: Any) -> Programs:
    setup = _abstract(setup_signature)
    carry, log = _layout(setup_signature, shape, platform := meshes.platform(device))
    mesh = device if isinstance(device, jax.sharding.Mesh) else None
    on_cpu, is_outside = platform == "cpu", setup.task.is_outside

    def placed(tree: Any, *axes: int) -> Any:
        return jax.tree.map(
            lambda x, where: jax.ShapeDtypeStruct((*axes, *x.shape), x.dtype, sharding=where),
            tree,
            meshes.shardings(device, tree),
        )

    def submit(
        function: Any, each: tuple[Any, ...], *common: Any, donate: Any = (), gives: Any = None
    ) -> Any:
        runs = _over_runs(function, len(each), batched=width > 1 or not (on_cpu or is_outside))
        mapped = jit(
            runs,
            donate_argnums=donate,
            join_kernels=shape.join_kernels and not mesh,
            **({"out_shardings": meshes.shardings(device, gives)} if mesh and gives else {}),
        )
        return pool.submit(spreading.lowered(mapped, *placed(each, width), *placed(common)).compile)

    # Compiling releases the GIL, so they overlap.
    with ThreadPoolExecutor() as pool, tracing_for(platform), spreading.over(mesh):
        advancing = run.advance_outside if is_outside else run.advance_to
        advance = submit(
            advancing, (setup, carry, log), _STEP, _STEP, donate=(1, 2), gives=(carry, log)
        )
        start = submit(
            _start,
            (setup, _SEED, carry.state if shape.is_warm else None),
            log.ends,
            gives=(carry, log),
        )
        scoring = functools.partial(_score, shape)
        score = submit(scoring, (setup, carry), _STEP) if shape.eval_episodes else None
        reopen = (
            submit(run.with_fresh_episodes, (setup, carry), donate=(1,)) if is_outside else None
        )
    return Programs(*(x and x.result() for x in (start, advance, score, reopen)))


def _over_runs(function: Callable[..., Any], mapped: int, batched: bool) -> Callable[..., Any]:
    """Map the first arguments over their leading axis. On CPU, one run is faster without `vmap`."""

    def runs(*arguments: Any) -> Any:
        each, common = arguments[:mapped], arguments[mapped:]
        if batched:
            return jax.vmap(lambda one: function(*one, *common))(each)
        only = jax.tree.map(lambda x: x.reshape(x.shape[1:]), each)
        return jax.tree.map(lambda x: x[None], function(*only, *common))

    return runs
