"""Matrix products and convolutions, in the form that suits their shapes and the platform."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as materialize

from jaxrl.xla.graph import Forms
from jaxrl.xla.platforms import by_platform

NARROW = 4  # a product of so few terms is cheaper fused with its neighbours than as a library call
SUMMED = 64  # terms in a convolution that an accelerator sums without a matrix product
STORED = 2**13  # elements that are worth a kernel of their own
SHORT = 128  # elements in a row


def stored(x: jax.Array) -> jax.Array:
    """`x`, which a CPU writes out if it is large.

    Fused into a gather, a reshape or a transpose, whatever computes it would not be vectorized.
    """
    return x if x.size < STORED else kept_on_cpu(x)


def row_means(x: jax.Array) -> jax.Array:
    """`x.mean(-1, keepdims=True)`. A CPU is slow to reduce short rows, but not to multiply them."""
    width, reduced = x.shape[-1], lambda: x.mean(-1, keepdims=True)
    if width > SHORT:
        return reduced()
    return by_platform(lambda: (x @ jnp.full(width, 1 / width))[..., None], reduced)


def kept_on_cpu(x: jax.Array) -> jax.Array:
    """`x`, which a CPU stores as it is. That fixes its layout, but would cost a GPU a kernel."""
    return by_platform(lambda: materialize(x), lambda: x)


def convolution(
    images: jax.Array, kernel: jax.Array, strides: tuple[int, ...], rounded: bool = False
) -> jax.Array:
    """`[batch, height, width, channels]` under a `[height, width, channels, outputs]` kernel."""
    (height, width), (down, across) = kernel.shape[:2], strides

    def as_product() -> jax.Array:
        windows = _windows(stored(images), height, width, down, across)
        matrix = kernel.reshape(-1, kernel.shape[3])
        rows = stored(windows).reshape(-1, len(matrix))
        return (rounded_product if rounded else fast_product)(rows, matrix).reshape(
            *windows.shape[:3], -1
        )

    def as_sum() -> jax.Array:
        """One kernel. Windows would be a quarter of a small network's memory traffic."""
        x = images[..., None]
        rows, columns = x.shape[1] - height + 1, x.shape[2] - width + 1
        return sum(  # type: ignore[return-value]
            (x[:, i : i + rows : down, j : j + columns : across] * kernel[i, j]).sum(3)
            for i, j in np.ndindex(height, width)
        )

    if rounded or kernel[..., 0].size > SUMMED:
        return as_product()
    return by_platform(as_product, as_sum)


def _windows(images: jax.Array, height: int, width: int, down: int, across: int) -> jax.Array:
    """`[batch, rows, columns, height, width * channels]`. A gather copies whole lines at a time."""
    count, *sides, channels = images.shape
    corners = jnp.meshgrid(
        jnp.arange(count),
        jnp.arange((sides[0] - height) // down + 1) * down,
        jnp.arange((sides[1] - width) // across + 1) * across * channels,
        indexing="ij",
    )
    return jax.lax.gather(
        images.reshape(count, sides[0], -1),
        jnp.stack(corners, -1),
        jax.lax.GatherDimensionNumbers((3, 4), (0,), (0, 1, 2)),
        (1, height, width * channels),
        mode="promise_in_bounds",
    )


def _any_convolution(images: jax.Array, kernel: jax.Array, **how: Any) -> jax.Array | None:
    """`lax.conv_general_dilated` over one or two axes, as a `convolution` for each group."""
    result_type = how["preferred_element_type"] or images.dtype
    if images.ndim not in (3, 4) or how["batch_group_count"] > 1 or result_type != images.dtype:
        return None
    (batch, channels, *sides), (outputs, inputs, *taps), result = how["dimension_numbers"]
    images = images.transpose(batch, *sides, channels)
    kernel = kernel.transpose(*taps, inputs, outputs)

    def padded(x: jax.Array, first: int, edges: Any, spacing: Any) -> jax.Array:
        inner = [(*edge, space - 1) for edge, space in zip(edges, spacing, strict=True)]
        amounts = [(0, 0, 0)] * first + inner + [(0, 0, 0)] * (2 - first)
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), amounts)
        return x if len(sides) == 2 else jnp.expand_dims(x, first)

    images = padded(images, 1, how["padding"], how["lhs_dilation"])
    kernel = padded(kernel, 0, [(0, 0)] * len(taps), how["rhs_dilation"])
    strides, groups = (1, *how["window_strides"])[-2:], how["feature_group_count"]
    if groups == 1:
        y = convolution(images, kernel, strides)
    else:
        apart = (x.reshape(*x.shape[:3], groups, -1) for x in (images, kernel))
        y = jax.vmap(lambda x, own: convolution(x, own, strides), 3, 3)(*apart)
    y = y.reshape(len(y), *y.shape[3 - len(sides) : 3], -1)
    return jnp.moveaxis(y, range(y.ndim), (result[0], *result[2:], result[1]))


# Within a loop, XLA's CPU compiler gives the gradients of its own convolutions naive code.
CPU_CONVOLUTIONS: Forms = {"conv_general_dilated": _any_convolution}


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


def rounded_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel` with bfloat16 operands."""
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
        through_kernel = materialize(jnp.einsum("oi,bi->ob", materialize(stored(dkernel).T), x)).T
    else:
        through_kernel = jnp.einsum("ib,io->bo", materialize(stored(x).T), dkernel)

    return _cpu_product(x, kernel), through_x + through_kernel
