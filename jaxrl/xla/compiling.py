"""`jax.jit`, with the compiler settings that suit the size of the work."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.errors import InputError
from jaxrl.xla import kernels
from jaxrl.xla.graph import within

ARITHMETIC = {"conv_general_dilated", "dot_general", "mul"}  # a replay ring is only ever moved

# By the elements in a program's largest operand, from 0 up. Each option was measured to help on a
# CPU, and other platforms ignore them.
_WIDE: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
OPTIONS_FROM = {
    # One core, since handing over a small operation costs more than it does. It compiles in half
    # the time, and runs as fast.
    0: _WIDE
    | {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
    },
    2**16: _WIDE,  # operations overlap, and large ones are split between cores
}


def jit(
    function: Callable[..., Any] | None = None, *, join_kernels: bool = True, **options: Any
) -> Any:
    """`jax.jit(function, **options)`, compiled as `train`'s own programs are.

    On CPU, small work stays on one core and compiles sooner, and large work uses every core.
    Results differ from those of `jax.jit` by rounding alone. It must be outermost, with any `vmap`,
    `grad` or `jax.jit` inside. `join_kernels` is jaxrl's own compiler pass.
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
    each: dict[int, Any] = {  # they share their traces
        size: jax.jit(marked, compiler_options=tuned | own, **options)
        for size, tuned in OPTIONS_FROM.items()
    }
    known: dict[Any, Any] = {}

    def suited(*arguments: Any, **named: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, named))
        shapes = structure, *[getattr(x, "shape", None) for x in leaves]
        if (chosen := known.get(shapes)) is None:
            size = largest_operand(each[0].trace(*arguments, **named).jaxpr)
            chosen = known[shapes] = each[max(least for least in each if least <= size)]
        return chosen

    @functools.wraps(function, updated=())
    def jitted(*arguments: Any, **named: Any) -> Any:
        return suited(*arguments, **named)(*arguments, **named)

    vars(jitted).update(
        trace=lambda *x, **named: suited(*x, **named).trace(*x, **named),
        lower=lambda *x, **named: suited(*x, **named).lower(*x, **named),
        eval_shape=each[0].eval_shape,
        clear_cache=lambda: [one.clear_cache() for one in each.values()],
    )
    return jitted


def largest_operand(jaxpr: Any) -> int:
    """The elements in the largest array that a program multiplies, or gets by multiplying."""
    equations = (one for outer in jaxpr.eqns for one in within(outer))
    arithmetic = (one for one in equations if one.primitive.name in ARITHMETIC)
    return max((x.aval.size for one in arithmetic for x in (*one.invars, *one.outvars)), default=0)
