"""A traced function as a flat list of operations, any part of which can be run alone."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

Value = int  # an index into a graph's `types`
# Other ways to compute primitives, by name. Each returns None where it does not apply.
Forms = Mapping[str, Callable[..., Any]]


class Operation(NamedTuple):
    """One of JAX's equations, between a graph's values."""

    equation: Any
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    def __call__(self, operands: list[Any], forms: Forms) -> Sequence[Any]:
        primitive, params = self.equation.primitive, self.equation.params
        with self.equation.ctx.manager:
            result = None
            if self.name in forms:
                result = forms[self.name](*map(jnp.asarray, operands), **params)
            if result is None:
                result = primitive.bind(*operands, **primitive.get_bind_params(params))
        return result if primitive.multiple_results else [result]


@dataclasses.dataclass
class Graph:
    """`inputs` and `outputs` are the function's arguments and result, with values as leaves."""

    forms: Forms
    inputs: Any = None
    outputs: Any = None
    types: list[Any] = dataclasses.field(default_factory=list)
    constants: dict[Value, Any] = dataclasses.field(default_factory=dict)
    operations: list[Operation] = dataclasses.field(default_factory=list)

    def needed(
        self, wanted: Iterable[Value], given: Collection[Value], effects: bool = False
    ) -> tuple[list[Operation], list[Value]]:
        """The operations that lead from `given` to `wanted`, and which of `given` they read."""
        read, operations = set(wanted), []
        for operation in reversed(self.operations):
            is_read = any(x in read and x not in given for x in operation.outputs)
            if is_read or (effects and operation.equation.effects):
                operations.append(operation)
                read.update(operation.inputs)
        return operations[::-1], sorted(x for x in read if x in given)

    def run(self, wanted: Any, given: Mapping[Value, Any], effects: bool = False) -> Any:
        """The arrays of a pytree of values. Operations with effects run only if asked to."""
        arrays = {**self.constants, **given}
        for operation in self.needed(jax.tree.leaves(wanted), given, effects)[0]:
            results = operation([arrays[x] for x in operation.inputs], self.forms)
            arrays.update(zip(operation.outputs, results, strict=True))
        return jax.tree.map(arrays.__getitem__, wanted)

    def downstream(
        self, sources: Iterable[Value], also: Callable[[Operation], bool] = lambda _: False
    ) -> set[Value]:
        """`sources`, the results of the operations that `also` picks, and all that they lead to."""
        reached = set(sources)
        for operation in self.operations:
            if also(operation) or not reached.isdisjoint(operation.inputs):
                reached.update(operation.outputs)
        return reached


def trace(function: Callable[..., Any], forms: Forms, *arguments: Any) -> Graph:
    """The graph of `function`, with calls to jitted functions opened up."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
    graph = Graph(forms)

    def new(atom: Any, *constant: Any) -> Value:
        if constant:
            graph.constants[len(graph.types)] = constant[0]
        graph.types.append(atom.aval)
        return len(graph.types) - 1

    def add(closed: Any, inputs: list[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = {x: new(x, array) for x, array in zip(jaxpr.constvars, closed.consts, strict=True)}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Iterable[Any]) -> list[Value]:
            return [new(x, x.val) if isinstance(x, core.Literal) else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            if equation.primitive is core.primitives.jit_p:
                outputs = add(equation.params["jaxpr"], read(equation.invars))
            else:
                outputs = [*map(new, equation.outvars)]
                graph.operations.append(Operation(equation, read(equation.invars), outputs))
            values.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    inputs = [*map(new, closed.jaxpr.invars)]
    graph.inputs = jax.tree.unflatten(jax.tree.structure(arguments), inputs)
    graph.outputs = jax.tree.unflatten(jax.tree.structure(result), add(closed, inputs))
    return graph


def rewritten(function: Callable[..., Any], forms: Forms, *arguments: Any) -> Any:
    """`function(*arguments)`, computed with other `forms`."""
    graph = trace(function, forms, *arguments)
    return graph.run(graph.outputs, paired(graph.inputs, arguments), effects=True)


def paired(values: Any, partners: Any) -> dict[Value, Any]:
    """For each value in a pytree, the leaf at its place in another."""
    return dict(zip(jax.tree.leaves(values), jax.tree.leaves(partners), strict=True))


def within(equation: Any) -> Iterator[Any]:
    """An equation, and all those in its branches, loops and calls."""
    inner = (x for jaxpr in core.jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    return itertools.chain([equation], *map(within, inner))
