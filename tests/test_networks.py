"""The fast layers compute what flax's and XLA's own do."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from probes import assert_close, key

import jaxrl
from jaxrl import Box, Discrete, InputError, dqn
from jaxrl.networks.layers import Dense
from jaxrl.xla.platforms import tracing_for


@pytest.fixture(params=["cpu", "accelerator"])
def forms(request):
    with tracing_for(request.param):
        yield


def random_like(tree, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f4"), tree)


def random_params(network, inputs):
    return random_like(jax.eval_shape(network.init, key(), inputs), seed=1)


# The sizes reach each arrangement of the product, and of its two gradients.
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [((6, 3), 2), ((6, 4), 7), ((16, 9), 2), ((2, 12), 11), ((30, 20), 5), ((2, 5, 6), 6)],
)
def test_dense_equals_flax_in_value_and_derivatives(shape, outputs, forms):
    x = random_like(np.empty(shape))
    primals = random_params(nn.Dense(outputs), x), x
    tangents, cotangent = random_like((primals, np.empty((*shape[:-1], outputs))), seed=2)

    def everything(layer, primals, tangents, cotangent):
        def gradient(*primals):
            return jax.vjp(layer.apply, *primals)[1](cotangent)

        # The gradient's own derivative is what a meta-gradient uses.
        return jax.jvp(layer.apply, primals, tangents), jax.jvp(gradient, primals, tangents)

    both = jax.jit(lambda *a: [everything(kind(outputs), *a) for kind in (Dense, nn.Dense)])
    assert_close(*both(primals, tangents, cotangent), 1e-4)


def test_dense_starts_from_flax_weights():
    both = jax.jit(lambda k: [kind(3).init(k, np.ones((1, 5))) for kind in (Dense, nn.Dense)])
    assert_close(*both(key()))


@pytest.mark.parametrize(
    ("kernel", "stride", "layer_norm"), [((3, 2), (1, 1), False), ((4, 2), (3, 2), True)]
)
def test_convnet_equals_lax_conv_in_value_and_gradient(kernel, stride, layer_norm, forms):
    network = jaxrl.ConvNet((3, 5), kernel, (), stride, layer_norm=layer_norm)
    images = random_like(np.empty((2, 11, 14, 2)))
    params = random_params(network, images)

    def reference(params, x):
        for i, (size, step) in enumerate(zip(kernel, stride, strict=True)):
            layer, layout = params["params"][f"Conv_{i}"], ("NHWC", "HWIO", "NHWC")
            filters = layer["kernel"].reshape(size, size, x.shape[-1], -1)
            x = jax.lax.conv_general_dilated(x, filters, (step, step), "VALID", None, None, layout)
            x += layer["bias"]
            if layer_norm:
                x = nn.LayerNorm().apply({"params": params["params"][f"LayerNorm_{i}"]}, x)
            x = nn.relu(x)
        return x.reshape(len(x), -1)

    def with_gradient(apply):
        features, backward = jax.vjp(apply, params, images)
        return features, backward(random_like(features))

    actual, expected = jax.jit(lambda: [with_gradient(x) for x in (network.apply, reference)])()
    assert np.any(actual[0])
    assert_close(actual, expected, 1e-3 if layer_norm else 1e-4)


@pytest.mark.parametrize(("layer_norm", "activation"), [(False, "relu"), (True, "tanh")])
def test_mlp_equals_numpy(layer_norm, activation):
    network = jaxrl.MLP((6, 5), activation, layer_norm)
    obs = random_like({"a": np.empty((3, 2, 2)), "b": np.empty(3)})
    params = random_params(network, obs)
    x = np.column_stack([obs["a"].reshape(3, 4), obs["b"]])
    for i in range(2):
        dense = params["params"][f"Dense_{i}"]
        x = x @ dense["kernel"] + dense["bias"]
        if layer_norm:
            norm = params["params"][f"LayerNorm_{i}"]
            x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
            x = x * norm["scale"] + norm["bias"]
        x = np.tanh(x) if activation == "tanh" else np.maximum(x, 0)
    assert_close(jax.jit(network.apply)(params, obs), x, 1e-4)


@pytest.mark.parametrize(
    ("space", "rescale", "raw", "expected"),
    [
        (Discrete(3), False, np.int32([2]), [[0, 0, 1]]),
        (Box(0, 255, (1, 2), np.uint8), False, np.uint8([[[51, 255]]]), [[[0.2, 1]]]),
        (Box(0, 1, (2,), bool), False, np.array([[True, False]]), [[1, 0]]),
        (Box([2, -np.inf], [6, np.inf], (2,)), False, np.float32([[3, 7]]), [[3, 7]]),
        (Box([2, -np.inf], [6, np.inf], (2,)), True, np.float32([[3, 7]]), [[-0.5, 7]]),
    ],
)
def test_what_a_network_receives(space, rescale, raw, expected):
    config, spec = dqn.Config(rescale_obs=rescale), jaxrl.Spec(space, Discrete(2))
    assert_close(jax.jit(lambda obs: dqn.encoded(spec, obs, config))(raw), np.array(expected))


@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        ((4,), {(4, 64), (64, 64), (64, 2)}),
        ((10, 10, 4), {(3 * 3 * 4, 16), (8 * 8 * 16, 128), (128, 2)}),  # MinAtar's paper
        ((84, 84, 4), {(8 * 8 * 4, 16), (4 * 4 * 16, 32), (9 * 9 * 32, 256), (256, 2)}),  # DQN's
    ],
)
def test_default_network_suits_the_observation(shape, kernels):
    spec = jaxrl.Spec(Box(0, 1, shape), Discrete(2))
    state = jax.eval_shape(lambda k: dqn.init(k, spec, dqn.Config()), key())
    assert {x.shape for x in jax.tree.leaves(state.params) if x.ndim == 2} == kernels


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jaxrl.MLP(64), "hidden must list a size for each layer"),
        (lambda: jaxrl.MLP((64, 0)), "hidden must be at least 1"),
        (lambda: jaxrl.MLP(activation="rellu"), "Did you mean 'relu'"),
        (lambda: jaxrl.ConvNet((4, 4), kernel=(3,)), "kernel must be one number"),
        (lambda: random_params(jaxrl.ConvNet(), np.ones((1, 4))), "Use jaxrl.MLP"),
        (lambda: random_params(jaxrl.ConvNet(), np.ones((1, 2, 9, 1))), "kernel 3 is larger"),
    ],
)
def test_bad_networks_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
