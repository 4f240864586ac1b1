"""What an agent sees and does. Spaces are hashable, so states can hold them statically."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.blocks.settings import checked_number
from jaxrl.errors import InputError

PyTree = Any


@dataclasses.dataclass(frozen=True)
class Discrete:
    """The integers 0 to `n - 1`."""

    n: int

    shape = ()
    dtype = np.dtype(np.int32)

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checked_number("Discrete's n", self.n, int, low=1))


@dataclasses.dataclass(frozen=True, init=False)
class Box:
    """Arrays between bounds. The dtype decides storage: replay packs `bool` into bits."""

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, low: Any, high: Any, shape: Iterable[int], dtype: Any = np.float32) -> None:
        shape = tuple(int(size) for size in shape)
        vars(self).update(
            low=_hashable_bound(low, shape),
            high=_hashable_bound(high, shape),
            shape=shape,
            dtype=np.dtype(jax.dtypes.canonicalize_dtype(dtype)),
        )

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """`low` and `high` as float32 arrays of the box's shape."""
        low, high = (np.resize(np.float32(bound), self.shape) for bound in (self.low, self.high))
        return low, high

    @property
    def bounded(self) -> np.ndarray:
        """Which elements have a finite range. Environments write "none" as the largest float."""
        low, high = self.bounds
        return (low > -1e30) & (high < 1e30) & (low < high)


def _hashable_bound(bound: Any, shape: tuple[int, ...]) -> float | tuple[float, ...]:
    try:
        values = np.broadcast_to(np.asarray(bound, float), shape).ravel().tolist()
    except ValueError:
        raise InputError(f"A bound of shape {np.shape(bound)} does not fit {shape}.") from None
    return values[0] if len(set(values)) == 1 else tuple(values)


Space = Discrete | Box


@dataclasses.dataclass(frozen=True)
class Spec:
    """An agent's interface. `obs` is a space or a pytree of spaces."""

    obs: PyTree
    action: Space

    def __post_init__(self) -> None:
        for space in (*jax.tree.leaves(self.obs), self.action):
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
                "Choose an environment with discrete actions, such as CartPole-v1."
            )
        return self.action.n


def zeros(spaces: PyTree, *batch: int) -> PyTree:
    """Zeros with the shapes and dtypes of `spaces`, under leading axes `batch`."""
    return jax.tree.map(lambda space: jnp.zeros((*batch, *space.shape), space.dtype), spaces)


def batch_shape(
    name: str, spaces: PyTree, values: PyTree, axes: tuple[str, ...]
) -> tuple[int, ...]:
    """The sizes of the leading `axes`, after checking that the rest of `values` fits `spaces`."""
    if jax.tree.structure(values) != jax.tree.structure(spaces):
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

    Indices become one-hot and byte images span [0, 1]. `rescale` maps bounded elements to [-1, 1].
    """

    def encode_leaf(space: Space, x: jax.Array) -> jax.Array:
        if isinstance(space, Discrete):
            return jax.nn.one_hot(x, space.n)
        x = jnp.asarray(x, jnp.float32)
        if rescale:
            low, high = np.where(space.bounded, space.bounds[0], -1), space.bounds[1]
            high = np.where(space.bounded, high, 1)
            return (x - (low + high) / 2) * (2 / (high - low))
        return x / 255 if space.dtype == np.uint8 and len(space.shape) >= 2 else x

    return jax.tree.map(encode_leaf, spaces, obs)
