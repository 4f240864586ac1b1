"""Policies and critics: output layers on top of any torso."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.spaces import Discrete, PyTree, Space
from jaxrl.networks.layers import Dense
from jaxrl.networks.torsos import features_of, flatten
from jaxrl.rules.distributions import Categorical, Distribution, Gaussian
from jaxrl.rules.values import value_of

NEAR_ZERO = nn.initializers.variance_scaling(1e-4, "fan_in", "uniform")  # an unbiased first policy


class Head(nn.Module):
    """`outputs` numbers for each observation."""

    torso: nn.Module
    outputs: int
    kernel_init: nn.initializers.Initializer = Dense.kernel_init

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        return Dense(self.outputs, self.kernel_init, name="out")(features_of(self.torso, inputs))


class Policy(nn.Module):
    """A softmax for discrete actions, and a Gaussian, scaled to their bounds, for continuous.

    It also gives the torso's features, for other heads to share.
    """

    torso: nn.Module
    space: Space
    initial_std: Any
    learn_std: bool

    @nn.compact
    def __call__(self, inputs: PyTree) -> tuple[Distribution, jax.Array]:
        features = features_of(self.torso, inputs)
        return self._distribution(features), features

    @nn.nowrap
    def _distribution(self, features: jax.Array) -> Distribution:
        space = self.space
        if isinstance(space, Discrete):
            return Categorical(Dense(space.n, NEAR_ZERO, name="out")(features))
        mean = Dense(math.prod(space.shape), NEAR_ZERO, name="out")(features)
        log_std = jnp.log(self.initial_std * space.radius)
        if self.learn_std:
            log_std += self.param("log_std", nn.initializers.zeros, space.shape)
        return Gaussian(space.from_unit(mean.reshape(-1, *space.shape)), log_std)


class ActionValue(nn.Module):
    """`Q(s, a)` for given actions. Continuous ones join the torso's input."""

    torso: nn.Module
    space: Space

    @nn.compact
    def __call__(self, inputs: PyTree, action: jax.Array) -> jax.Array:
        space = self.space
        if isinstance(space, Discrete):
            return value_of(Dense(space.n, name="out")(features_of(self.torso, inputs)), action)
        unit_action = space.to_unit(action).reshape(len(action), -1)
        leaves = jax.tree.leaves(inputs)
        # A torso that was written for one vector still gets one.
        is_vector = len(leaves) == 1 and leaves[0].ndim <= 2
        joined: PyTree = {"obs": inputs, "action": unit_action}
        if is_vector:
            joined = flatten([inputs, unit_action])
        return Dense(1, name="out")(features_of(self.torso, joined))[:, 0]
