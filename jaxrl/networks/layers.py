"""Layers that compute what flax's do, in forms that XLA runs faster."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.xla.products import convolution, fast_product, rounded_product, row_means, stored


class Dense(nn.Module):
    """Computes what `flax.linen.Dense` does, from the same parameters.

    With `bfloat16` the product's operands are rounded to that, while weights and sums stay float32.
    """

    features: int
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    bfloat16: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, bias = self._weights(x.shape[-1])
        product = rounded_product if self.bfloat16 else fast_product
        return (product(x.reshape(-1, x.shape[-1]), kernel) + bias).reshape(*x.shape[:-1], -1)

    @nn.nowrap
    def _weights(self, inputs: int) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", self.kernel_init, (inputs, self.features))
        return kernel, self.param("bias", nn.initializers.zeros, (self.features,))


class Conv(Dense):
    """An unpadded convolution, whose kernel is stored as a matrix."""

    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        kernel, bias = self._weights(self.size**2 * images.shape[3])
        kernel = kernel.reshape(self.size, self.size, -1, self.features)
        return convolution(images, kernel, (self.stride, self.stride), self.bfloat16) + bias


class LayerNorm(nn.Module):
    """Computes what `flax.linen.LayerNorm` does, from the same parameters."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return _standard(x)[0] * scale + self.param("bias", nn.initializers.zeros, x.shape[-1:])


@jax.custom_jvp
def _standard(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row in standard deviations from its mean, and one over that deviation."""
    centred = x - row_means(x)
    factor = jax.lax.rsqrt(row_means(centred**2) + 1e-6)
    return centred * factor, factor


@_standard.defjvp
def _standard_jvp(primals: Any, tangents: Any) -> Any:
    """In terms of the results, so that reverse mode stores nothing else."""
    y, factor = _standard(*primals)
    y, dx = stored(y), tangents[0] * factor
    along = row_means(dx * y)
    return (y, factor), (dx - row_means(dx) - y * along, -factor * along)


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    """`max(x, 0)`. Its gradient reads the result, so `x` is never stored."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda dx, result, x: jnp.where(result > 0, dx, 0))
