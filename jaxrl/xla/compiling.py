"""`jax.jit`, with the compiler settings that suit a training loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.errors import InputError
from jaxrl.xla import kernels

# Each was measured to help on a CPU, and other platforms ignore them.
COMPILER_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",  # half the compile time, as fast a run
    # Cores go to whole runs. Splitting one run's small operations between them costs time.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def jit(
    function: Callable[..., Any] | None = None, *, join_kernels: bool = True, **options: Any
) -> Any:
    """`jax.jit(function, **options)`, compiled as `train`'s own programs are.

    On CPU that speeds up one run or one update, and compiles sooner. Results differ from those of
    `jax.jit` by rounding alone. It must be outermost, with any `vmap`, `grad` or `jax.jit` inside.
    Before jax 0.11.2, donating an argument forgoes most of the gain, as does turning off
    `join_kernels`, jaxrl's own compiler pass.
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
    tuned = COMPILER_OPTIONS | (options.pop("compiler_options", None) or {})
    return jax.jit(marked, compiler_options=tuned, **options)
