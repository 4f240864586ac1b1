"""Policies and critics: output layers on top of any torso."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import masks
from jaxrl.core.spaces import Box, Discrete, PyTree, Space, encode_actions
from jaxrl.core.spec import Spec
from jaxrl.networks.layers import Dense
from jaxrl.networks.torsos import features_of, flatten
from jaxrl.rules.distributions import Categorical, Distribution, Gaussian, Independent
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
    spec: Spec
    initial_std: Any
    learn_std: bool

    @nn.compact
    def __call__(self, inputs: PyTree) -> tuple[Distribution, jax.Array]:
        features = features_of(self.torso, inputs)
        spaces, structure = jax.tree.flatten(self.spec.action)
        names = [f"_{i}" for i in range(len(spaces))] if len(spaces) > 1 else [""]
        each = zip(spaces, masks.of_parts(self.spec, inputs), names, strict=True)
        parts = jax.tree.unflatten(structure, [self._part(features, *one) for one in each])
        return parts if isinstance(self.spec.action, Space) else Independent(parts), features

    @nn.nowrap
    def _part(self, features: jax.Array, space: Any, mask: Any, name: str) -> Distribution:
        outputs = Dense(space.width, NEAR_ZERO, name=f"out{name}")(features)
        if not isinstance(space, Box):
            return Categorical(space.scores(outputs, mask))
        log_std = jnp.log(self.initial_std * space.radius)
        if self.learn_std:
            log_std += self.param(f"log_std{name}", nn.initializers.zeros, space.shape)
        return Gaussian(space.from_unit(outputs.reshape(-1, *space.shape)), log_std)


class ActionValue(nn.Module):
    """`Q(s, a)` for given actions. All but a single discrete one join the torso's input.

    Any axis of `atoms` comes before the batch's.
    """

    torso: nn.Module
    spec: Spec
    atoms: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, inputs: PyTree, action: PyTree) -> jax.Array:
        space = self.spec.action
        if isinstance(space, Discrete):
            return value_of(Dense(space.n, name="out")(features_of(self.torso, inputs)), action)
        unit_action = flatten(
            space.to_unit(action) if isinstance(space, Box) else encode_actions(space, action)
        )
        leaves = jax.tree.leaves(inputs)
        # A torso that was written for one vector still gets one.
        is_vector = len(leaves) == 1 and leaves[0].ndim <= 2
        joined: PyTree = {"obs": inputs, "action": unit_action}
        if is_vector:
            joined = flatten([inputs, unit_action])
        output = Dense(math.prod(self.atoms), name="out")(features_of(self.torso, joined))
        return output.T.reshape(*self.atoms, -1)
