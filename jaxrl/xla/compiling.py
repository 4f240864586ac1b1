"""`jax.jit`, with the compiler settings that suit the size of the work."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.errors import InputError
from jaxrl.xla import kernels
from jaxrl.xla.graph import within

LARGE = 2**16  # elements in an operand, from which sharing operations between cores pays
ARITHMETIC = {"conv_general_dilated", "dot_general", "mul"}  # a replay ring is only ever moved

# Each was measured to help on a CPU, and other platforms ignore them.
FOR_LARGE_WORK: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
FOR_SMALL_WORK = FOR_LARGE_WORK | {
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",  # half the compile time, as fast a run
    # Cores go to whole runs. Splitting one run's small operations between them costs time.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def jit(
    function: Callable[..., Any] | None = None, *, join_kernels: bool = True, **options: Any
) -> Any:
    """`jax.jit(function, **options)`, compiled as `train`'s own programs are.

    On CPU, small work stays on one core and compiles sooner, and large work uses every core.
    Results differ from those of `jax.jit` by rounding alone. It must be outermost, with any `vmap`,
    `grad` or `jax.jit` inside. Before jax 0.11.2, donating an argument forgoes most of the gain, as
    does turning off `join_kernels`, jaxrl's own compiler pass.
    """
    if function is None:
        return functools.partial(jit, join_kernels=join_kernels, **options)
    if not callable(function):
        raise InputError(f"jit takes a function, such as make_train's run, not {function!r}.")

    @functools.wraps(function, updated=())
    def marked(*arguments: Any, **named: Any) -> Any:
        return function(*arguments, **named)

    marked.__name__ = kernels.PROGRAM if join_kernels else "unjoined_program"
    kernels.register()
    own = options.pop("compiler_options", None) or {}
    small, large = (  # they share their traces
        jax.jit(marked, compiler_options=tuned | own, **options)
        for tuned in (FOR_SMALL_WORK, FOR_LARGE_WORK)
    )
    known: dict[Any, Any] = {}

    def suited(*arguments: Any, **named: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, named))
        shapes = structure, *[getattr(x, "shape", None) for x in leaves]
        if (chosen := known.get(shapes)) is None:
            jaxpr = small.trace(*arguments, **named).jaxpr
            chosen = known[shapes] = large if is_large(jaxpr) else small
        return chosen

    @functools.wraps(function, updated=())
    def jitted(*arguments: Any, **named: Any) -> Any:
        return suited(*arguments, **named)(*arguments, **named)

    vars(jitted).update(
        trace=lambda *x, **named: suited(*x, **named).trace(*x, **named),
        lower=lambda *x, **named: suited(*x, **named).lower(*x, **named),
        eval_shape=small.eval_shape,
        clear_cache=lambda: small.clear_cache() or large.clear_cache(),
    )
    return jitted


def is_large(jaxpr: Any) -> bool:
    """Whether a program computes with any large array."""
    equations = (one for outer in jaxpr.eqns for one in within(outer))
    arithmetic = (one for one in equations if one.primitive.name in ARITHMETIC)
    return any(x.aval.size >= LARGE for one in arithmetic for x in (*one.invars, *one.outvars))
