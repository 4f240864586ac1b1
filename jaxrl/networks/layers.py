"""Layers that compute what flax's do, in forms that XLA runs faster."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as materialize

from jaxrl.xla.platforms import by_platform

NARROW = 4  # a product of so few terms is cheaper fused with its neighbours than as a library call
SUMMED = 64  # terms in a convolution that an accelerator sums without a matrix product
CACHED = 2**14  # transposing more elements than this costs more than the slower kernel does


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
        product = _rounded_product if self.bfloat16 else fast_product
        return (product(x.reshape(-1, x.shape[-1]), kernel) + bias).reshape(*x.shape[:-1], -1)

    @nn.nowrap
    def _weights(self, inputs: int) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", self.kernel_init, (inputs, self.features))
        return kernel, self.param("bias", nn.initializers.zeros, (self.features,))


class Conv(Dense):
    """An unpadded convolution, whose kernel is stored as a matrix.

    It takes `[channels, height, width, batch]`. With the batch last, a CPU's inner loops are long
    however few the channels are.
    """

    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        kernel, bias = self._weights(self.size**2 * len(images))

        def as_product() -> jax.Array:
            windows = patches(images, self.size, self.stride)
            product = _rounded_product if self.bfloat16 else jnp.dot
            columns = product(kernel.T, windows.reshape(len(windows), -1)) + bias[:, None]
            return columns.reshape(-1, *windows.shape[1:])

        def as_sum() -> jax.Array:
            """One kernel. Patches would be a quarter of a small network's memory traffic."""
            x, size, stride = images.transpose(3, 1, 2, 0)[..., None], self.size, self.stride
            taps = kernel.reshape(size, size, len(images), -1)
            rows, columns = (side - size + 1 for side in images.shape[1:3])
            total = sum(
                (x[:, i : i + rows : stride, j : j + columns : stride] * taps[i, j]).sum(3)
                for i, j in np.ndindex(size, size)
            )
            return (total + bias).transpose(3, 1, 2, 0)

        if self.bfloat16 or len(kernel) > SUMMED:
            return as_product()
        return by_platform(as_product, as_sum)


def kept_on_cpu(x: jax.Array) -> jax.Array:
    """`x`, which a CPU stores as it is. That fixes its layout, but would cost a GPU a kernel."""
    return by_platform(lambda: materialize(x), lambda: x)


def patches(images: jax.Array, kernel: int, stride: int) -> jax.Array:
    """`[channels, height, width, batch]`, with each window of `kernel` squared as the channels.

    That makes a convolution a matrix product, which for small images is several times faster than
    `lax.conv`, above all under `vmap`.
    """
    for axis in (2, 1):
        span = images.shape[axis] - kernel + 1
        shifted = [jax.lax.slice_in_dim(images, i, i + span, stride, axis) for i in range(kernel)]
        images = jnp.concatenate(shifted)
    return materialize(images)


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    """`max(x, 0)`. Its gradient reads the result, so `x` is never stored."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda dx, result, x: jnp.where(result > 0, dx, 0))


def fast_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`, for two matrices."""
    return by_platform(lambda: _cpu_product(x, kernel), lambda: _accelerator_product(x, kernel))


def _accelerator_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    if min(kernel.shape) <= NARROW:  # a sum fuses with its neighbours, and a library call does not
        return (x[:, :, None] * kernel).sum(1)
    return x @ kernel


def _product(x: jax.Array, kernel: jax.Array) -> Any:
    if len(kernel) <= NARROW:
        return sum(x[:, i, None] * kernel[i] for i in range(len(kernel)))
    return x @ kernel


def _rounded_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.dot(jnp.bfloat16(x), jnp.bfloat16(kernel), preferred_element_type=jnp.float32)


@jax.custom_jvp
def _cpu_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    if kernel.shape[1] <= NARROW < len(kernel):  # products with a vector need no library call
        return jnp.stack([x @ column for column in kernel.T], 1)
    return _product(x, kernel)


@_cpu_product.defjvp
def _cpu_product_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """`dx @ kernel + x @ dkernel`, arranged for the products that reverse mode derives from it.

    XLA's fast CPU kernels want untransposed operands. So each gradient copies whichever side of its
    product is the smaller to transpose, behind a barrier that stops XLA from undoing that.
    """
    (x, kernel), (dx, dkernel) = primals, tangents
    (batch, inputs), outputs = x.shape, kernel.shape[1]

    if outputs <= NARROW:
        through_x = jnp.stack([(dx * kernel[:, i]).sum(1) for i in range(outputs)], 1)
    elif batch * (inputs + outputs) < inputs * outputs:
        through_x = materialize(jnp.einsum("io,ib->ob", kernel, materialize(dx.T))).T
    else:
        through_x = dx @ kernel

    if outputs * (batch + inputs) < batch * inputs:
        through_kernel = materialize(jnp.einsum("oi,bi->ob", materialize(dkernel.T), x)).T
    elif x.size <= CACHED:
        through_kernel = jnp.einsum("ib,io->bo", materialize(x.T), dkernel)
    else:
        through_kernel = x @ dkernel

    return _cpu_product(x, kernel), through_x + through_kernel
