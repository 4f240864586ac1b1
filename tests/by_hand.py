"""Helpers for checking an algorithm against NumPy."""

import jax
import numpy as np
from probes import key

import jaxrl
from jaxrl import Discrete, Transition

# One linear layer and plain SGD, so that a step is the gradient.
RATE = 0.1
LINEAR = {"network": jaxrl.MLP(()), "optimizer": "sgd", "learning_rate": RATE}
LINEAR |= {"max_grad_norm": None, "gamma": 0.9}


def random_state(algorithm, spec, config, seed=0):
    """A state with random floats and zero counters, made without compiling."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda k: algorithm.init(k, spec, config), key())
    return jax.tree.map(
        lambda x: np.array(rng.normal(0, 0.5, x.shape) * (x.dtype.kind == "f"), x.dtype), shapes
    )


def random_batch(spec, *shape, seed=0):
    """Random transitions. The second terminates, the third is truncated and the fourth is both."""
    rng = np.random.default_rng(seed)

    def draw(space):
        if isinstance(space, Discrete):
            return rng.integers(space.n, size=shape, dtype=np.int32)
        return np.float32(rng.normal(size=(*shape, *space.shape)))

    position = np.arange(np.prod(shape)).reshape(shape)
    flags = np.isin(position, [1, 3]), np.isin(position, [2, 3])
    reward = np.float32(rng.normal(size=shape))
    return Transition(draw(spec.obs), draw(spec.action), reward, draw(spec.obs), *flags)


def linear(params, x, name="out"):
    layer = params["params"][name]
    return x @ np.float64(layer["kernel"]) + layer["bias"]


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def pick(values, action):
    return np.take_along_axis(values, action[..., None], -1)[..., 0]


def slope(function, params):
    """The gradient of a NumPy function by central differences, which owes nothing to JAX."""
    params = jax.tree.map(lambda x: np.array(x, np.float64), params)

    def along(leaf):
        result = np.zeros(leaf.shape)
        for index in np.ndindex(leaf.shape):
            leaf[index] += 1e-6
            above = function(params)
            leaf[index] -= 2e-6
            result[index] = (above - function(params)) / 2e-6
            leaf[index] += 1e-6
        return result

    return jax.tree.map(along, params)


def descended(loss, params, rate=RATE):
    return jax.tree.map(lambda x, gradient: x - rate * gradient, params, slope(loss, params))
