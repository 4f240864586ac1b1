"""`by_platform` for a whole run, whose accelerator form is traced only if it is compiled.

Tracing that form takes seconds, which a CPU's user should not pay.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxrl.xla.platforms import by_platform, is_chosen, tracing_for

_deferred = core.Primitive("deferred")
_deferred.multiple_results = True


def deferred(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, in the forms of the platform that it is compiled for."""
    if is_chosen():
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    arrays = [leaves[i] for i in traced]
    precision = jax.config.values["jax_default_matmul_precision"]  # it may differ when compiling
    known = [None if i in traced else x for i, x in enumerate(leaves)]

    def of_arrays(*arrays: Any) -> Any:
        return function(*jax.tree.unflatten(structure, _with(known, traced, arrays)))

    with tracing_for("cpu"):
        cpu, result = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)

    def accelerator(*arrays: Any) -> list[Any]:
        with jax.default_matmul_precision(precision), tracing_for("accelerator"):
            return jax.tree.leaves(of_arrays(*arrays))

    # A tracer that the function closes over would be stale later, and effects must be declared.
    cannot_wait = cpu.effects or any(isinstance(x, jax.core.Tracer) for x in cpu.consts)
    outputs = (_both if cannot_wait else _deferred.bind)(*arrays, cpu=cpu, accelerator=accelerator)
    return jax.tree.unflatten(jax.tree.structure(result), outputs)


def _with(values: Any, positions: list[int], others: Any) -> list[Any]:
    changes = dict(zip(positions, others, strict=True))
    return [changes.get(i, x) for i, x in enumerate(values)]


def _both(*arrays: Any, cpu: Any, accelerator: Any) -> Any:
    return by_platform(lambda: core.jaxpr_as_fun(cpu)(*arrays), lambda: accelerator(*arrays))


def _batched(arrays: Any, axes: Any, *, cpu: Any, accelerator: Any) -> Any:
    cpu = jax.make_jaxpr(jax.vmap(core.jaxpr_as_fun(cpu), tuple(axes)))(*arrays)
    outputs = _deferred.bind(*arrays, cpu=cpu, accelerator=jax.vmap(accelerator, tuple(axes)))
    return outputs, [0] * len(outputs)


def _differentiated(arrays: Any, tangents: Any, **forms: Any) -> Any:
    moved = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    return jax.jvp(
        lambda *some: _both(*_with(arrays, moved, some), **forms),
        [arrays[i] for i in moved],
        [tangents[i] for i in moved],
    )


_deferred.def_impl(_both)
_deferred.def_abstract_eval(lambda *_, cpu, accelerator: cpu.out_avals)
batching.primitive_batchers[_deferred] = _batched
ad.primitive_jvps[_deferred] = _differentiated
mlir.register_lowering(_deferred, mlir.lower_fun(lambda *x, cpu, accelerator: accelerator(*x)))
mlir.register_lowering(
    _deferred, mlir.lower_fun(lambda *x, cpu, accelerator: core.jaxpr_as_fun(cpu)(*x)), "cpu"
)
