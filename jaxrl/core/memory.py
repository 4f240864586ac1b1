"""What a recurrent agent carries from step to step, and observations that come with it."""

from collections.abc import Callable
from typing import Any

import jax
from flax import struct

from jaxrl.core.spaces import PyTree


class Memory(struct.PyTreeNode):
    """What an agent knows just before an observation. Every array leads with the batch's axes.

    Attributes:
        hidden: For each of the algorithm's networks, the arrays of its cell.
        action: The previous one.
        reward: The previous one.
        fresh: The observation starts an episode, so the rest is ignored.
    """

    hidden: Any
    action: PyTree
    reward: Any
    fresh: Any

    def seeing(self, obs: PyTree) -> "Seen":
        """What `act`, `value` and the like take in place of `obs`."""
        return Seen(obs, self)


class Seen(struct.PyTreeNode):
    """A batch of observations, each with the memory before it.

    Attributes:
        length: The rows are `[length, sequences]`, flattened. A network reads the `hidden` of each
            sequence's first row, and computes the others.
        past: Sequences whose hidden states replace those stored. Without `at` they are a burn-in:
            they lead up to these sequences, and get no gradient.
        at: For each row, the row of `past` that it follows.
        network: Which entry of `hidden` is the reader's.
    """

    obs: PyTree
    memory: Memory
    length: int = struct.field(pytree_node=False, default=1)
    past: "Seen | None" = None
    at: jax.Array | None = None
    network: int = struct.field(pytree_node=False, default=0)


def bare(obs: PyTree) -> PyTree:
    """Observations without any memory."""
    return obs.obs if isinstance(obs, Seen) else obs


def on_obs(change: Callable[[PyTree], PyTree], obs: PyTree) -> PyTree:
    """`change(obs)`, which leaves any memory as it is."""
    if not isinstance(obs, Seen):
        return change(obs)
    return obs.replace(obs=change(obs.obs), past=obs.past and on_obs(change, obs.past))


def for_network(index: int, obs: PyTree) -> PyTree:
    """`obs` as one of an algorithm's several networks reads it."""
    return obs.replace(network=index) if isinstance(obs, Seen) else obs
