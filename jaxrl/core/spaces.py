"""What an agent sees and does. Spaces are hashable, so states can hold them statically."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.settings import checked_number
from jaxrl.errors import InputError

PyTree = Any

NO_BOUND = 1e30  # environments write "none" as the largest float
SMALL_COUNT = 32  # bytes that stay below this are counts or kinds, and not intensities


@dataclasses.dataclass(frozen=True)
class Discrete:
    """`n` integers from `start`. As actions, `act` and `update` number them from 0 all the same."""

    n: int
    start: int = 0

    shape = ()
    dtype = np.dtype(np.int32)

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checked_number("Discrete's n", self.n, int, low=1))
        object.__setattr__(self, "start", checked_number("Discrete's start", self.start, int))

    def sample(self, key: jax.Array, count: int) -> jax.Array:
        """`count` uniform actions."""
        return jax.random.randint(key, (count,), 0, self.n)

    def applied(self, action: Any) -> jax.Array:
        """An agent's actions as the environment receives them."""
        return jnp.asarray(action, jnp.int32) + self.start


@dataclasses.dataclass(frozen=True, init=False)
class Box:
    """Arrays between bounds. The dtype decides storage: replay packs `bool` into bits.

    Attributes:
        scale: What a network's input is divided by. By default 255 for bytes, unless their bounds
            show them to be small counts, and otherwise 1.
        inward: How far inside its bound a policy starts, where an action has only one.
    """

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float
    inward: float

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: Iterable[int],
        dtype: Any = np.float32,
        scale: float | None = None,
        inward: float = 1,
    ) -> None:
        if not np.iterable(shape):
            raise InputError(f"A Box's shape is a tuple, such as (4,), not {shape!r}.")
        shape = tuple(int(size) for size in shape)
        vars(self).update(
            low=_hashable_bound(low, shape),
            high=_hashable_bound(high, shape),
            shape=shape,
            dtype=np.dtype(jax.dtypes.canonicalize_dtype(dtype)),
        )
        if np.any(np.greater(self.low, self.high)):
            raise InputError(f"A Box's low ({low}) must not be above its high ({high}).")
        highest = np.max(self.high, initial=0)
        is_bytes = highest >= SMALL_COUNT if highest < NO_BOUND else len(shape) >= 2
        default = 255 if self.dtype == np.uint8 and is_bytes else 1
        vars(self).update(scale=default if scale is None else scale, inward=inward)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """`low` and `high` as float32 arrays of the box's shape."""
        low, high = (np.resize(np.float32(bound), self.shape) for bound in (self.low, self.high))
        return low, high

    @property
    def bounded(self) -> np.ndarray:
        """Which elements have a finite range."""
        low, high = self.bounds
        return (low > -NO_BOUND) & (high < NO_BOUND) & (low < high)

    @property
    def radius(self) -> np.ndarray:
        """Half of each element's range, or 1 where it has none."""
        return np.where(self.bounded, self.bounds[1] / 2 - self.bounds[0] / 2, 1)

    def to_unit(self, x: Any) -> Any:
        """Map the bounds to -1 and 1. Elements without bounds stay as they are."""
        return (x - self._centre) / self.radius

    def from_unit(self, x: Any) -> Any:
        """The inverse of `to_unit`, except that 0 lies `inward` of a lone bound."""
        low, high = self.bounds
        beside = np.where(low > -NO_BOUND, low + self.inward, high - self.inward).clip(low, high)
        is_lone = ~self.bounded & ((low > -NO_BOUND) | (high < NO_BOUND)) & (self.inward > 0)
        return np.where(is_lone, beside, self._centre) + x * self.radius

    def applied(self, action: Any) -> jax.Array:
        """An agent's actions as the environment receives them: clipped, and whole if need be."""
        clipped = jnp.clip(action, *self.bounds)
        return (jnp.round(clipped) if self.dtype.kind in "biu" else clipped).astype(self.dtype)

    def sample(self, key: jax.Array, count: int) -> jax.Array:
        """`count` uniform draws."""
        return self.from_unit(jax.random.uniform(key, (count, *self.shape), minval=-1, maxval=1))

    @property
    def _centre(self) -> np.ndarray:
        low, high = (np.where(self.bounded, bound, 0) for bound in self.bounds)
        return low / 2 + high / 2


def _hashable_bound(bound: Any, shape: tuple[int, ...]) -> float | tuple[float, ...]:
    try:
        values = np.broadcast_to(np.asarray(bound, float), shape).ravel().tolist()
    except ValueError:
        raise InputError(f"A bound of shape {np.shape(bound)} does not fit {shape}.") from None
    return values[0] if len(set(values)) == 1 else tuple(values)


@dataclasses.dataclass(frozen=True, init=False)
class Combinations(Discrete):
    """Each array of whole numbers in a box as one action. The last element runs fastest."""

    box: Box = Box(0, 0, ())

    def __init__(self, box: Box) -> None:
        vars(self).update(box=box, n=int(np.prod(box.bounds[1] - box.bounds[0] + 1)), start=0)

    def applied(self, action: Any) -> jax.Array:
        low, high = (bound.astype(int).ravel() for bound in self.box.bounds)
        table = low + np.stack(np.unravel_index(np.arange(self.n), high - low + 1), 1)
        return jnp.asarray(table.reshape(-1, *self.box.shape), self.box.dtype)[action]


Space = Discrete | Box


@dataclasses.dataclass(frozen=True)
class States:
    """How observations map to the rows of a table, where their space does not say.

    Attributes:
        index: From one observation to its row, below `count`.
        action_counts: For each state, how many of the first actions it offers, if not all.
    """

    count: int
    index: Callable[[PyTree], jax.Array]
    action_counts: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Spec:
    """An agent's interface. `obs` is a space or a pytree of spaces."""

    obs: PyTree
    action: Space
    states: States | None = None
    wiring: tuple[tuple[str, str], ...] = ()  # in a state: the settings that it was built with

    def __post_init__(self) -> None:
        for space in (*(jax.tree.leaves(self.obs) or [self.obs]), self.action):
            if not isinstance(space, Space):
                raise InputError(f"A Spec holds jaxrl.Box and jaxrl.Discrete, not {space!r}.")

    def __hash__(self) -> int:
        return hash((*jax.tree.leaves(self.obs), self.action))

    @property
    def num_actions(self) -> int:
        """How many discrete actions there are."""
        if not isinstance(self.action, Discrete):
            raise InputError(
                "This algorithm needs discrete actions, but the environment's are continuous. "
                "Use ppo, sac, td3, a2c, reinforce or cem, or an environment such as CartPole-v1."
            )
        return self.action.n

    @property
    def bounded_actions(self) -> Box:
        """The space of continuous actions, each between finite bounds."""
        if not isinstance(self.action, Box) or not self.action.bounded.all():
            raise InputError(
                "This algorithm needs continuous actions with finite bounds. Use ppo, which takes "
                "any actions, or dqn for discrete ones; or an environment such as Pendulum-v1."
            )
        return self.action

    def offered_actions(self, states: int) -> np.ndarray:
        """Whether each of a table's `states` offers each action."""
        counts = (self.states and self.states.action_counts) or (self.num_actions,) * states
        return np.arange(self.num_actions) < np.array(counts)[:, None]


def same_structure(one: PyTree, other: PyTree) -> bool:
    """Whether two pytrees differ at most in their leaves."""
    structures: list[Any] = [jax.tree.structure(one), jax.tree.structure(other)]
    return bool(structures[0] == structures[1])


def zeros(spaces: PyTree, *batch: int) -> PyTree:
    """Zeros with the shapes and dtypes of `spaces`, under leading axes `batch`."""
    return jax.tree.map(lambda space: jnp.zeros((*batch, *space.shape), space.dtype), spaces)


def batch_shape(
    name: str, spaces: PyTree, values: PyTree, axes: tuple[str, ...]
) -> tuple[int, ...]:
    """The sizes of the leading `axes`, after checking that the rest of `values` fits `spaces`."""
    if not same_structure(values, spaces):
        raise InputError(
            f"{name} must be arrays in the structure {jax.tree.structure(spaces)}, "
            f"not {jax.tree.structure(values)}."
        )
    leading = np.shape(jax.tree.leaves(values)[0])[: len(axes)]
    for space, value in zip(jax.tree.leaves(spaces), jax.tree.leaves(values), strict=True):
        if len(leading) != len(axes) or np.shape(value) != (*leading, *space.shape):
            expected = ", ".join(map(str, (*axes, *space.shape)))
            raise InputError(f"{name} must have shape [{expected}], not {list(np.shape(value))}.")
    return leading


def encode(spaces: PyTree, obs: PyTree, rescale: bool = False) -> PyTree:
    """Raw observations as a network's float32 input.

    Indices become one-hot, and bytes span [0, 1]. `rescale` maps bounded elements to [-1, 1].
    """

    def encode_leaf(space: Space, x: jax.Array) -> jax.Array:
        if isinstance(space, Discrete):
            return jax.nn.one_hot(jnp.asarray(x) - space.start, space.n)
        x = jnp.asarray(x, jnp.float32)
        if rescale:
            return space.to_unit(x)
        return x if space.scale == 1 else x / space.scale

    return jax.tree.map(encode_leaf, spaces, obs)
