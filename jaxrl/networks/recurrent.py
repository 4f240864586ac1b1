"""Networks with memory."""

import dataclasses
from typing import Any, NoReturn

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.memory import Seen
from jaxrl.core.settings import checked_flag, checked_number
from jaxrl.core.spaces import PyTree, encode_actions
from jaxrl.core.spec import Spec
from jaxrl.errors import InputError, unknown
from jaxrl.networks.adapters import as_module, check_network
from jaxrl.networks.cells import CELLS, Hidden, Own
from jaxrl.networks.torsos import Remembering, features_of, flatten
from jaxrl.xla.spreading import spread

HIDDEN = "hidden"  # the collection in which a pass leaves its cell's arrays


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """A torso, then a recurrent cell. It is a `network` for `ppo`, `a2c`, `pqn` and `dqn`.

    Attributes:
        torso: Any network. The default suits the observation.
        size: Of the cell's output.
        cell: "gru", "lstm" or "mingru"; or a cell of your own, as `flax.linen.GRUCell(64)` is.
        then: A network for the cell's output, if any.
        previous_action: Give the cell the action before each observation.
        previous_reward: Give it the reward likewise, as `sign(r) log(1 + |r|)`.
    """

    torso: Any = None
    size: int = 64
    cell: Any = "gru"
    then: Any = None
    previous_action: bool = False
    previous_reward: bool = False

    def __post_init__(self) -> None:
        for name in ("torso", "then"):
            check_network(f"Recurrent's {name}", getattr(self, name))
        if not isinstance(self.cell, nn.Module) and self.cell not in tuple(CELLS):
            raise unknown("cell", self.cell, CELLS)
        if isinstance(self.cell, nn.Module) and not hasattr(self.cell, "initialize_carry"):
            raise InputError("A cell needs initialize_carry, as flax.linen.RNNCellBase has.")
        flags = "previous_action", "previous_reward"
        vars(self).update({name: checked_flag(name, getattr(self, name)) for name in flags})
        vars(self).update(size=checked_number("size", self.size, int, low=1))

    def __call__(self, *_: Any) -> NoReturn:
        raise InputError("Recurrent must be outermost. Give it your layers as torso and then.")

    def around(self, torso: nn.Module, spec: Spec) -> nn.Module:
        """The module, given its torso as one."""
        cell = CELLS[self.cell](self.size) if isinstance(self.cell, str) else Own(self.cell)
        then = None if self.then is None else as_module(self.then)
        return _Module(torso, cell, then, spec, self.previous_action, self.previous_reward)


class _Module(Remembering):
    torso: nn.Module
    cell: nn.Module
    then: nn.Module | None
    spec: Spec
    previous_action: bool
    previous_reward: bool

    def __call__(self, seen: Seen) -> jax.Array:
        hidden, outputs = self._after(seen, seen.network)
        if not self.is_initializing():
            self.sow(HIDDEN, "after", hidden)
        return outputs if self.then is None else features_of(self.then, outputs)

    @nn.nowrap
    def _after(self, seen: Seen, network: int) -> tuple[Hidden, jax.Array]:
        """The cell's arrays and its output after each row."""
        memory, width = seen.memory, len(seen.memory.fresh) // seen.length
        if seen.past is None:
            start = memory.hidden and tuple(x[:width] for x in memory.hidden[network])
        elif seen.at is None:
            start = tuple(
                jax.lax.stop_gradient(x[-width:]) for x in self._after(seen.past, network)[0]
            )
        else:
            start = tuple(x[seen.at] for x in self._after(seen.past, network)[0])
        previous: list[Any] = []
        if self.previous_action:
            previous.append(encode_actions(self.spec.action, memory.action))
        if self.previous_reward:
            previous.append(jnp.sign(memory.reward) * jnp.log1p(abs(memory.reward)))
        previous = [jnp.where(memory.fresh[:, None], 0, flatten(x)) for x in previous]
        rows = flatten([features_of(self.torso, seen.obs), previous]), memory.fresh
        after = self.cell(
            start, *(spread(x.reshape(seen.length, width, *x.shape[1:]), 1) for x in rows)
        )
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), after)


def hidden_after(network: nn.Module, variables: PyTree, seen: Seen) -> Hidden:
    """The arrays of a network's cell after each row. A network without one has none."""
    return tuple(jax.tree.leaves(network.apply(variables, seen, mutable=True)[1].get(HIDDEN)))
