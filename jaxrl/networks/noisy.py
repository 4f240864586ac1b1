"""Noisy layers (Fortunato et al., 2018) for any flax network, as learned noise on its weights.

Every dense layer gets factorised Gaussian noise. Convolutions get none.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl.core.spaces import PyTree
from jaxrl.networks.layers import Conv
from jaxrl.networks.variables import NOISE_SCALES


def init(network: nn.Module, key: jax.Array, inputs: PyTree, initial_scale: Any) -> PyTree:
    """A network's variables, and a noise scale for each weight of its dense layers."""
    convolutions = set()  # jaxrl's own, whose kernels are matrices too

    def note(call: Any, arguments: Any, named: Any, context: Any) -> Any:
        if isinstance(context.module, Conv) and context.method_name == "__call__":
            convolutions.add(context.module.path)
        return call(*arguments, **named)

    with nn.intercept_methods(note):
        variables = network.init(key, inputs)
    weights, scales = flatten_dict(variables["params"]), {}
    for (*layer, name), kernel in weights.items():
        if name == "kernel" and kernel.ndim == 2 and tuple(layer) not in convolutions:
            for path in weights.keys() & {(*layer, "kernel"), (*layer, "bias")}:
                scales[path] = jnp.full_like(weights[path], initial_scale / len(kernel) ** 0.5)
    return {**variables, NOISE_SCALES: unflatten_dict(scales)}


def perturbed(key: jax.Array, variables: PyTree, amount: Any = 1.0) -> PyTree:
    """The variables under one draw of the noise, `amount` times as strong as their scales say."""
    weights, scales = flatten_dict(variables["params"]), flatten_dict(variables[NOISE_SCALES])
    kernels = sorted(path for path in scales if path[-1] == "kernel")
    for path, layer_key in zip(kernels, jax.random.split(key, len(kernels)), strict=True):
        normal = jax.random.normal(layer_key, (sum(scales[path].shape),))
        inputs, outputs = jnp.split(
            jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [len(scales[path])]
        )
        weights[path] = weights[path] + scales[path] * jnp.outer(inputs, amount * outputs)
        if (bias := (*path[:-1], "bias")) in scales:
            weights[bias] = weights[bias] + scales[bias] * amount * outputs
    return {**variables, "params": unflatten_dict(weights)}
