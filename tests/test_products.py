"""The forms of layers and the compiler's options, which both follow the work's shape."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import assert_close, key

import jaxrl
from jaxrl.networks.layers import LayerNorm
from jaxrl.networks.variables import apply
from jaxrl.xla import compiling


def with_gradients(function, *arguments):
    def total(*arguments):
        return jnp.sin(y := function(*arguments)).sum(), y

    return jax.jit(jax.grad(total, (0, 1), has_aux=True))(*arguments)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv(5, (3, 2), (2, 1), "SAME"), (2, 7, 6, 3)),
        (nn.Conv(6, (2, 3), 1, ((0, 2), (1, 0)), kernel_dilation=(3, 1)), (2, 7, 6, 3)),
        (nn.Conv(6, (3, 3), 2, "VALID", feature_group_count=2), (2, 8, 7, 4)),
        (nn.Conv(5, (4,), 3, "CAUSAL"), (2, 11, 3)),
        (nn.ConvTranspose(5, (3, 3), (2, 2)), (2, 4, 5, 3)),
    ],
)
def test_your_own_convolutions_become_products_with_the_same_values_and_gradients(layer, shape):
    x = np.float32(np.random.default_rng(0).normal(size=shape))
    params = jax.jit(layer.init)(key(), x)

    def ours(params, x):
        return apply(layer, params, x)

    assert_close(with_gradients(ours, params, x), with_gradients(layer.apply, params, x), 1e-4)
    for function, is_left in ((ours, False), (layer.apply, True)):
        text = jax.jit(function).trace(params, x).lower(lowering_platforms=("cpu",)).as_text()
        assert ("stablehlo.convolution" in text) == is_left


@pytest.mark.parametrize("width", [16, 200])
def test_layer_norm_equals_flax_in_value_and_gradients(width):
    x, (scale, bias) = np.split(np.float32(np.random.default_rng(0).normal(1, 2, (7, width))), [5])
    params = {"params": {"scale": scale, "bias": bias}}
    ours, theirs = (with_gradients(kind().apply, params, x) for kind in (LayerNorm, nn.LayerNorm))
    assert_close(ours, theirs, 1e-4)


def test_a_programs_size_is_its_largest_product_in_any_loop_and_not_what_it_only_moves():
    def work(ring, x):
        x = jax.lax.fori_loop(0, 3, lambda _, x: (x @ jnp.ones((8, 50)))[:, :8], x)
        return ring.at[0].set(x[0, 0])

    traced = jax.make_jaxpr(work)(np.zeros(10_000), np.zeros((20, 8)))
    assert compiling.largest_operand(traced) == 20 * 50


def test_jit_chooses_options_anew_for_each_shape(monkeypatch):
    monkeypatch.setattr(compiling, "OPTIONS_FROM", {0: {}, 100: {"an_option_for_large_work": 1}})
    square = jaxrl.jit(lambda x: x * x)
    assert square(np.full(99, 3.0)).sum() == 99 * 9
    with pytest.raises(Exception, match="an_option_for_large_work"):
        square(np.ones(100))
