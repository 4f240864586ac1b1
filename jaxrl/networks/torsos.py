"""Networks from encoded observations to features. Algorithms add their own output layers."""

import inspect
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.memory import bare
from jaxrl.core.settings import checked_flag, checked_number
from jaxrl.core.spaces import Box, PyTree
from jaxrl.errors import InputError, unknown
from jaxrl.networks.layers import Conv, Dense, LayerNorm, relu
from jaxrl.xla.platforms import precise_products
from jaxrl.xla.products import stored

Activation = Literal["relu", "tanh", "silu", "elu"]
ACTIVATIONS = {"relu": relu, "tanh": nn.tanh, "silu": nn.silu, "elu": nn.elu}
# The usual names of a linen module's flag, and its value in training.
TRAINING_FLAGS = {"train": True, "training": True, "is_training": True}
TRAINING_FLAGS |= {"deterministic": False, "use_running_average": False}
LAYER_FLAGS = {nn.Dropout: "deterministic", nn.BatchNorm: "use_running_average"}  # if left unset


class MLP(nn.Module):
    """Dense layers over the flattened observation. `layer_norm` precedes each activation.

    `bfloat16` rounds the operands of their matrix products, for hardware that is faster so.
    """

    hidden: Sequence[int] = (64, 64)
    activation: Activation = "relu"
    layer_norm: bool = False
    bfloat16: bool = False

    def __post_init__(self) -> None:
        _check_layers(self, "hidden")
        super().__post_init__()

    @nn.compact
    def __call__(self, obs: PyTree) -> jax.Array:
        x = flatten(obs)
        for width in self.hidden:
            x = _activate(self, Dense(width, bfloat16=self.bfloat16)(x))
        return x


class ConvNet(nn.Module):
    """Unpadded convolutions over `[height, width, channels]` images, then dense layers.

    `kernel` and `stride` are one number, or one for each layer. In a dict observation, each image
    has its own convolutions, and the other entries join at the dense layers.
    """

    channels: Sequence[int] = (16,)
    kernel: int | Sequence[int] = 3
    hidden: Sequence[int] = (128,)
    stride: int | Sequence[int] = 1
    activation: Activation = "relu"
    layer_norm: bool = False
    bfloat16: bool = False

    def __post_init__(self) -> None:
        _check_layers(self, "channels", "hidden")
        for name in ("kernel", "stride"):
            if not isinstance(getattr(self, name), Sequence):
                object.__setattr__(self, name, (getattr(self, name),) * len(self.channels))
            if len(getattr(self, name)) != len(self.channels):
                raise InputError(f"{name} must be one number, or one for each of the channels.")
        _check_layers(self, "kernel", "stride")
        super().__post_init__()

    @nn.compact
    def __call__(self, obs: PyTree) -> jax.Array:
        if all(x.ndim < 3 for x in jax.tree.leaves(obs)):
            raise InputError("ConvNet needs image observations. Use jaxrl.MLP for vectors.")
        features = [self._convolve(x) if x.ndim >= 3 else x for x in jax.tree.leaves(obs)]
        return MLP(self.hidden, self.activation, self.layer_norm, self.bfloat16)(features)

    @nn.nowrap
    def _convolve(self, image: jax.Array) -> jax.Array:
        x = image.reshape(*image.shape[:3], -1)
        layers: Any = (self.channels, self.kernel, self.stride)
        for channels, kernel, stride in zip(*layers, strict=True):
            if kernel > min(x.shape[1:3]):
                raise InputError(f"kernel {kernel} is larger than its {x.shape[1:3]} input.")
            x = Conv(channels, bfloat16=self.bfloat16, size=kernel, stride=stride)(x)
            x = stored(_activate(self, x.reshape(-1, channels))).reshape(x.shape)
        return x


class Remembering(nn.Module):
    """A torso that reads the memory in a `Seen`, where others get its observations alone."""


class Without(nn.Module):
    """A torso that never sees some entries of a dict observation."""

    torso: nn.Module
    names: tuple[str, ...]

    def __call__(self, inputs: PyTree) -> jax.Array:
        return features_of(self.torso, without(self.names, inputs))


def without(names: tuple[str, ...], entries: PyTree) -> PyTree:
    """A dict less some of its entries."""
    return {name: x for name, x in entries.items() if name not in names} if names else entries


def flatten(batch: PyTree) -> jax.Array:
    """A pytree of `[batch, ...]` arrays as one `[batch, features]` matrix."""
    parts = [x.reshape(len(x), math.prod(x.shape[1:])) for x in jax.tree.leaves(batch)]
    return jnp.concatenate(parts, -1)


def columns(matrix: jax.Array, spaces: list[Any]) -> list[jax.Array]:
    """A `[batch, features]` matrix cut into each space's `width`."""
    return jnp.split(matrix, [*itertools.accumulate(space.width for space in spaces[:-1])], 1)


def features_of(torso: nn.Module, inputs: PyTree) -> jax.Array:
    """Any torso's output as `[batch, features]`. A dropout key puts it in training mode."""
    training, parameters = torso.has_rng("dropout"), inspect.signature(torso.__call__).parameters
    flags = {name: training == on for name, on in TRAINING_FLAGS.items() if name in parameters}

    def fill_in(call: Any, arguments: Any, named: Any, context: Any) -> Any:
        name = LAYER_FLAGS.get(type(context.module)) if context.method_name == "__call__" else None
        if name and len(arguments) < 2 and named.get(name, getattr(context.module, name)) is None:
            named = {**named, name: not training}
        return call(*arguments, **named)

    with precise_products(), nn.intercept_methods(fill_in):
        return flatten(torso(inputs if isinstance(torso, Remembering) else bare(inputs), **flags))


def default_network(spaces: PyTree, layer_norm: bool = False) -> nn.Module:
    """An MLP for vectors, MinAtar's network for small images, the 2013 DQN paper's for large."""
    sides = [
        min(x.image_size) for x in jax.tree.leaves(spaces) if isinstance(x, Box) and x.image_size
    ]
    if not sides or min(sides) < 3:
        return MLP(layer_norm=layer_norm)
    if min(sides) < 20:
        return ConvNet(layer_norm=layer_norm)
    return ConvNet((16, 32), kernel=(8, 4), hidden=(256,), stride=(4, 2), layer_norm=layer_norm)


def _activate(network: MLP | ConvNet, x: jax.Array) -> jax.Array:
    if network.layer_norm:
        x = LayerNorm()(x)
    return ACTIVATIONS[network.activation](x)


def _check_layers(network: MLP | ConvNet, *names: str) -> None:
    if network.activation not in ACTIVATIONS:
        raise unknown("activation", network.activation, ACTIVATIONS)
    for name in ("layer_norm", "bfloat16"):
        object.__setattr__(network, name, checked_flag(name, getattr(network, name)))
    for name in names:
        sizes = getattr(network, name)
        if not isinstance(sizes, Sequence):
            raise InputError(f"{name} must list a size for each layer, such as (64, 64).")
        sizes = tuple(checked_number(name, size, int, low=1) for size in sizes)
        object.__setattr__(network, name, sizes)  # a tuple, because configs are hashed
