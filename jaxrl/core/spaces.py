"""What an agent sees and does. Spaces are hashable, so states can hold them statically."""

import dataclasses
import math
from collections.abc import Iterable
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

    @property
    def width(self) -> int:
        """How many outputs a network needs to choose one."""
        return self.n

    @property
    def mask_shape(self) -> tuple[int, ...]:
        """That of one observation's `action_mask`."""
        return (self.n,)

    def legal(self, mask: jax.Array) -> jax.Array:
        """A batch of masks as `[batch, n]` flags."""
        return _some_or_all(mask != 0)

    def scores(self, outputs: jax.Array, mask: Any = None) -> jax.Array:
        """`[batch, width]` outputs, with minus infinity for illegal choices."""
        return outputs if mask is None else jnp.where(self.legal(mask), outputs, -jnp.inf)


@dataclasses.dataclass(frozen=True, init=False)
class MultiDiscrete:
    """An action of several parts, each with so many choices. `act` numbers them from 0.

    Attributes:
        start: What the environment calls each part's first choice.
        received: The dtype that it gets them in.
    """

    counts: tuple[int, ...]
    shape: tuple[int, ...]
    start: tuple[int, ...]
    received: np.dtype[Any]
    dtype = np.dtype(np.int32)

    def __init__(self, counts: Any, start: Any = 0, received: Any = np.int32) -> None:
        if not np.ndim(counts) or not np.size(counts):
            raise InputError(f"MultiDiscrete takes a list of counts, as [3, 4], not {counts!r}.")
        each = np.ravel(counts).tolist()
        vars(self).update(
            counts=tuple(checked_number("A count of MultiDiscrete", n, int, low=1) for n in each),
            shape=np.shape(counts),
            start=tuple(np.broadcast_to(start, np.shape(counts)).ravel().tolist()),
            received=np.dtype(jax.dtypes.canonicalize_dtype(received)),
        )

    def sample(self, key: jax.Array, count: int) -> jax.Array:
        """`count` uniform actions."""
        return jax.random.randint(key, (count, *self.shape), 0, np.reshape(self.counts, self.shape))

    def applied(self, action: Any) -> jax.Array:
        """An agent's actions as the environment receives them."""
        return jnp.asarray(action + np.reshape(self.start, self.shape), self.received)

    @property
    def width(self) -> int:
        """How many outputs a network needs to choose one."""
        return sum(self.counts)

    @property
    def mask_shape(self) -> tuple[int, ...]:
        """An `action_mask` lists each part's flags in turn."""
        return (self.width,)

    def scores(self, outputs: jax.Array, mask: Any = None) -> jax.Array:
        """`[batch, *shape, choices]`, with minus infinity for illegal choices and for padding."""
        counts, choices = np.array(self.counts)[:, None], np.arange(max(self.counts))
        real = choices < counts
        places = np.where(real, counts.cumsum(0) - counts + choices, 0)

        def by_part(x: jax.Array) -> jax.Array:
            return x.reshape(len(x), *real.shape) if real.all() else x[:, places]

        legal = real if mask is None else _some_or_all(by_part(mask != 0) & real) & real
        return jnp.where(legal, by_part(outputs), -jnp.inf).reshape(len(outputs), *self.shape, -1)


class MultiBinary(MultiDiscrete):
    """An action of `shape` switches, each 0 or 1."""

    def __init__(self, shape: int | Iterable[int], received: Any = np.int32) -> None:
        sizes = [checked_number("MultiBinary's size", n, int, low=1) for n in np.ravel(shape)]  # type: ignore[arg-type]
        super().__init__(np.full(sizes, 2), received=received)


def _some_or_all(flags: jax.Array) -> jax.Array:
    return flags | ~flags.any(-1, keepdims=True)


@dataclasses.dataclass(frozen=True, init=False)
class Box:
    """Arrays between bounds. The dtype decides storage: replay packs `bool` into bits.

    Attributes:
        scale: What a network's input is divided by. By default 255 for bytes, unless their bounds
            show them to be small counts, and otherwise 1.
        inward: How far inside its bound a policy starts, where an action has only one.
        channels_first: An image leads with its channels, or with its stacked frames.
        frames: How many consecutive frames it stacks along those channels, oldest first. Replay
            stores each once.
    """

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float
    inward: float
    channels_first: bool
    frames: int

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: Iterable[int],
        dtype: Any = np.float32,
        scale: float | None = None,
        inward: float = 1,
        channels_first: bool = False,
        frames: int = 1,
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
        vars(self).update(
            scale=default if scale is None else scale, inward=inward, channels_first=channels_first
        )
        vars(self).update(frames=checked_number("A Box's frames", frames, int, low=1))
        if (shape or (1,))[0 if channels_first else -1] % self.frames:
            raise InputError(f"The channels of a Box of shape {shape} are not {frames} frames.")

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
    def width(self) -> int:
        """How many elements it has."""
        return math.prod(self.shape)

    @property
    def image_size(self) -> tuple[int, ...]:
        """Its height and width, or nothing if it is no image."""
        return self.shape[1:3] if self.channels_first else self.shape[:2] * (len(self.shape) == 3)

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
    if isinstance(bound, tuple) and np.shape(bound) == (math.prod(shape),):  # another box's
        bound = np.reshape(bound, shape)
    try:
        values = np.broadcast_to(np.asarray(bound, float), shape).ravel().tolist()
    except ValueError:
        raise InputError(f"A bound of shape {np.shape(bound)} does not fit {shape}.") from None
    return values[0] if len(set(values)) == 1 else tuple(values)


@dataclasses.dataclass(frozen=True, init=False)
class Combinations(Discrete):
    """Each combination of the `parts` as one action. The last part runs fastest."""

    parts: Any = None
    is_joint: bool = False  # whether a mask has a flag for each combination, or each part's choices

    def __init__(self, parts: MultiDiscrete, is_joint: bool = False) -> None:
        vars(self).update(parts=parts, is_joint=is_joint, n=math.prod(parts.counts), start=0)

    def applied(self, action: Any) -> jax.Array:
        each = jnp.stack(jnp.unravel_index(action, self.parts.counts), -1)
        return self.parts.applied(each.reshape(*jnp.shape(action), *self.parts.shape))

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return self.parts.counts if self.is_joint else self.parts.mask_shape

    def legal(self, mask: jax.Array) -> jax.Array:
        counts = self.parts.counts
        if self.is_joint:
            return super().legal(mask.reshape(len(mask), -1))
        each = map(_some_or_all, jnp.split(mask != 0, np.cumsum(counts)[:-1].tolist(), 1))
        choices = np.unravel_index(np.arange(self.n), counts)
        return jnp.stack([x[:, own] for x, own in zip(each, choices, strict=True)]).all(0)


Space = Discrete | Box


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

    Indices become one-hot, bytes span [0, 1], and channels go last. `rescale` maps bounded
    elements to [-1, 1].
    """

    def encode_leaf(space: Space, x: jax.Array) -> jax.Array:
        if isinstance(space, Discrete):
            return jax.nn.one_hot(jnp.asarray(x) - space.start, space.n)
        x = jnp.asarray(x, jnp.float32)
        x = space.to_unit(x) if rescale else x if space.scale == 1 else x / space.scale
        if space.channels_first:
            x = jnp.moveaxis(x, 1, 3).reshape(len(x), *space.shape[1:3], -1)
        return x

    return jax.tree.map(encode_leaf, spaces, obs)


def encode_actions(spaces: PyTree, action: PyTree) -> list[jax.Array]:
    """A batch of actions as a network's input: one-hot, or clipped and scaled to their bounds."""

    def encode_leaf(space: Any, x: jax.Array) -> Any:
        if isinstance(space, Box):
            return space.to_unit(jnp.clip(x, *space.bounds))
        if isinstance(space, Discrete):
            return jax.nn.one_hot(x, space.n)
        owners = np.repeat(np.arange(len(space.counts)), space.counts)
        choices = np.concatenate([*map(np.arange, space.counts)])
        return jnp.float32(x.reshape(len(x), -1)[:, owners] == choices)

    return jax.tree.leaves(jax.tree.map(encode_leaf, spaces, action))
