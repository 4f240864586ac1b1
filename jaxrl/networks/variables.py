"""A network's variables: the weights that gradients train, and the rest, such as BatchNorm's.

Both live in one dict of flax collections. So they are checkpointed and copied to targets together.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl.core.spaces import PyTree
from jaxrl.xla.graph import rewritten
from jaxrl.xla.platforms import by_platform
from jaxrl.xla.products import CPU_CONVOLUTIONS

NOISE_SCALES = "noise_scales"
WEIGHTS = ("params", NOISE_SCALES)
_TRAINING = "_training"


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Training:
    """Rides in a network's variables within `gradients`, so that a loss need not pass it on."""

    key: jax.Array
    others: dict[str, PyTree]  # as the latest pass left them


def apply(network: nn.Module, variables: PyTree, *arguments: Any, **options: Any) -> Any:
    """A network's output. It is in training mode if `variables` came from `gradients`."""
    training, rngs = variables.get(_TRAINING), None
    others = jax.lax.stop_gradient(training.others if training else others_of(variables))
    if training:
        training.key, dropout, any_other = jax.random.split(training.key, 3)
        rngs = {"dropout": dropout, "params": any_other}

    def call() -> Any:
        own = {**weights_of(variables), **others}
        return network.apply(own, *arguments, rngs=rngs, mutable=list(others), **options)

    if any(x.ndim > 2 for x in jax.tree.leaves(weights_of(variables))):  # a user's convolutions
        output, moved = by_platform(lambda: rewritten(call, CPU_CONVOLUTIONS), call)
    else:
        output, moved = call()
    if training and others:
        training.others = moved
    return output


def gradients(
    key: jax.Array, loss: Callable[[PyTree], tuple[jax.Array, Any]], params: PyTree
) -> tuple[PyTree, PyTree, Any]:
    """Differentiate `loss(params) -> (total, metrics)` with every network in training mode.

    Returns:
        The gradients of the weights, `params` with their other variables moved on, and the metrics.
    """
    parts, structure = jax.tree.flatten(params, _is_network)

    def of_weights(weights: PyTree) -> Any:
        modes = {
            i: _Training(jax.random.fold_in(key, i), others_of(part))
            for i, part in enumerate(parts)
            if _is_network(part)
        }
        marked = [
            {**x, _TRAINING: modes[i]} if i in modes else x
            for i, x in enumerate(jax.tree.leaves(weights, _is_network))
        ]
        total, metrics = loss(jax.tree.unflatten(structure, marked))
        return total, ({i: mode.others for i, mode in modes.items()}, metrics)

    grads, (moved, metrics) = jax.grad(of_weights, has_aux=True)(weights_of(params))
    parts = [{**part, **moved[i]} if i in moved else part for i, part in enumerate(parts)]
    return grads, jax.tree.unflatten(structure, parts), metrics


def observed(key: jax.Array, network: nn.Module, variables: PyTree, inputs: PyTree) -> PyTree:
    """`variables` after a pass in training mode, where no gradient needs such a pass."""
    training = _Training(key, others_of(variables))
    if training.others:
        apply(network, {**variables, _TRAINING: training}, inputs)
    return {**variables, **training.others}


def weights_of(params: PyTree) -> PyTree:
    """The weights alone of a state's or a loss's `params`, as for a penalty on their size."""
    return _each_network(lambda x: {name: x[name] for name in WEIGHTS if name in x}, params)


def others_of(variables: PyTree) -> dict[str, PyTree]:
    """One network's collections that gradients do not train."""
    return {name: x for name, x in variables.items() if name not in (*WEIGHTS, _TRAINING)}


def with_weights(params: PyTree, weights: PyTree) -> PyTree:
    """`params`, with the weights that `weights_of` would give replaced."""
    return jax.tree.map(
        lambda old, new: {**old, **new} if _is_network(old) else new,
        params,
        weights,
        is_leaf=_is_network,
    )


def followed(online: PyTree, target: PyTree, tau: Any) -> PyTree:
    """`target` after a Polyak step toward `online`. Counters and the like are copied."""

    def follow(new: jax.Array, old: jax.Array) -> Any:
        is_float = jnp.issubdtype(new.dtype, jnp.floating)
        return optax.incremental_update(new, old, tau) if is_float else jnp.where(tau > 0, new, old)

    return jax.tree.map(follow, online, target)


def _each_network(change: Callable[[Any], Any], params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: change(x) if _is_network(x) else x, params, is_leaf=_is_network)


def _is_network(part: Any) -> bool:
    return isinstance(part, Mapping) and "params" in part
