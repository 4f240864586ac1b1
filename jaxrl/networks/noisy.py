"""Noisy layers (Fortunato et al., 2018) for any flax network, as learned noise on its weights.

Every dense layer gets factorised Gaussian noise. Convolutions get none.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl.core.spaces import PyTree

SCALES = "noise_scales"  # a collection of variables beside "params"


def with_scales(variables: PyTree, initial_scale: Any) -> PyTree:
    """A network's variables, and a noise scale for each weight of its dense layers."""
    weights, scales = flatten_dict(variables["params"]), {}
    for (*layer, name), kernel in weights.items():
        if name == "kernel" and kernel.ndim == 2 and not "".join(layer[-1:]).startswith("Conv"):
            for path in weights.keys() & {(*layer, "kernel"), (*layer, "bias")}:
                scales[path] = jnp.full_like(weights[path], initial_scale / len(kernel) ** 0.5)
    return {**variables, SCALES: unflatten_dict(scales)}


def perturbed(key: jax.Array, variables: PyTree, amount: Any = 1.0) -> PyTree:
    """The variables under one draw of the noise, `amount` times as strong as their scales say."""
    weights, scales = flatten_dict(variables["params"]), flatten_dict(variables[SCALES])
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
