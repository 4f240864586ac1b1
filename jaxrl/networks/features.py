"""Tables and linear features, which take a network's place in the classic value methods."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.masks import without_mask
from jaxrl.core.settings import checked_number
from jaxrl.core.spaces import Discrete, PyTree, Space
from jaxrl.core.spec import Spec, States
from jaxrl.errors import InputError

MAX_FEATURES = 2**24


class Features:
    """A value is the sum of some rows of a weight matrix, each times its feature."""

    step_size = 0.1  # the default learning rate

    def size(self, spec: Spec) -> int:
        """How many features there are. Refuses observations that they cannot describe."""
        raise NotImplementedError

    def active(self, spec: Spec, obs: PyTree) -> tuple[jax.Array, jax.Array]:
        """For one observation, the rows whose features may be nonzero, and those features."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Table(Features):
    """A row for each state.

    Indices, integer arrays with bounds and the finite built-in tasks need no arguments. For other
    observations, give the number of `states` and an `index` function from an observation to one.
    """

    states: int | None = None
    index: Callable[[PyTree], jax.Array] | None = None

    def __post_init__(self) -> None:
        if (self.states is None) != (self.index is None):
            raise InputError("Give a Table both states and index, or neither.")
        if self.states is not None:
            checked_number("states", self.states, int, low=1)

    def size(self, spec: Spec) -> int:
        found = self._given(spec)
        if found is None and not is_finite(spec):
            raise InputError(
                "A table needs finitely many states, but these observations are continuous or too "
                "many. Use sarsa or q_learning with TileCoding(), Fourier() or MLP() as the "
                "network, or dyna; or give Table(states, index)."
            )
        return found.count if found else math.prod(np.concatenate(_radices(spec)).tolist())

    def row(self, spec: Spec, obs: PyTree) -> jax.Array:
        """One observation's state, or -1 if it lies outside the declared space."""
        if found := self._given(spec):
            row = jnp.asarray(found.index(obs), jnp.int32)
            return jnp.where((row >= 0) & (row < found.count), row, -1)
        spaces, radices = _entries(spec, spec.obs), np.concatenate(_radices(spec))
        pairs = zip(spaces, _entries(spec, obs), strict=True)
        digits = jnp.concatenate([jnp.ravel(jnp.int32(x) - _lowest(space)) for space, x in pairs])
        places = np.cumprod([1, *radices[:-1]])
        return jnp.where(((digits >= 0) & (digits < radices)).all(), (digits * places).sum(), -1)

    def active(self, spec: Spec, obs: PyTree) -> tuple[jax.Array, jax.Array]:
        row = self.row(spec, obs)[None]
        # An impossible state must not pass for another. NaN marks the run as diverged.
        return jnp.maximum(row, 0), jnp.where(row < 0, jnp.nan, 1.0)

    def _given(self, spec: Spec) -> States | None:
        return States(self.states, self.index) if self.states and self.index else spec.states


@dataclasses.dataclass(frozen=True)
class Aggregation(Features):
    """Neighbouring states share a value. Each dimension is cut into `groups` equal parts."""

    groups: int = 10

    def size(self, spec: Spec) -> int:
        return _checked_size(
            self, checked_number("groups", self.groups, int, 1) ** _width(self, spec)
        )

    def active(self, spec: Spec, obs: PyTree) -> tuple[jax.Array, jax.Array]:
        cells = jnp.minimum(jnp.int32(_unit(spec, obs) * self.groups), self.groups - 1)
        return (cells * self.groups ** np.arange(len(cells))).sum(keepdims=True), jnp.ones(1)


@dataclasses.dataclass(frozen=True)
class TileCoding(Features):
    """`tilings` offset grids, with `tiles` along each dimension (Sutton and Barto, 9.5.4)."""

    tilings: int = 8
    tiles: int = 8

    @property
    def step_size(self) -> float:  # type: ignore[override]
        return 0.3 / self.tilings

    def size(self, spec: Spec) -> int:
        per_tiling = (checked_number("tiles", self.tiles, int, 1) + 1) ** _width(self, spec)
        return _checked_size(self, checked_number("tilings", self.tilings, int, 1) * per_tiling)

    def active(self, spec: Spec, obs: PyTree) -> tuple[jax.Array, jax.Array]:
        x, tiling = _unit(spec, obs), np.arange(self.tilings)
        offsets = np.outer(tiling, 2 * np.arange(len(x)) + 1) % self.tilings / self.tilings
        cells = jnp.int32(x * self.tiles + offsets)
        side = self.tiles + 1  # offsets need a spare tile
        rows = tiling * side ** len(x) + (cells * side ** np.arange(len(x))).sum(1)
        return rows, jnp.ones(self.tilings)


@dataclasses.dataclass(frozen=True)
class Fourier(Features):
    """`cos(π c·x)` for every `c` in `{0, ..., order}` to the number of dimensions."""

    order: int = 3

    step_size = 0.005

    def size(self, spec: Spec) -> int:
        return _checked_size(
            self, (checked_number("order", self.order, int, 0) + 1) ** _width(self, spec)
        )

    def active(self, spec: Spec, obs: PyTree) -> tuple[jax.Array, jax.Array]:
        x = _unit(spec, obs)
        waves = np.array(list(itertools.product(range(self.order + 1), repeat=len(x))))
        return jnp.arange(len(waves)), jnp.cos(jnp.pi * (waves * x).sum(1))


def is_finite(spec: Spec) -> bool:
    """Whether a plain `Table` can hold these observations."""

    def countable(space: Space) -> bool:
        if isinstance(space, Discrete):
            return True
        return space.dtype.kind in "biu" and bool((np.abs(space.bounds) < 2**24).all())

    if spec.states is not None:
        return True
    spaces = _entries(spec, spec.obs)
    return all(map(countable, spaces)) and np.log2(np.concatenate(_radices(spec))).sum() <= 24


def _entries(spec: Spec, obs: PyTree) -> list[Any]:
    """Those that tell the state. Each flag of a mask would double the features."""
    return jax.tree.leaves(without_mask(spec, obs)) or jax.tree.leaves(obs)


def _lowest(space: Space) -> Any:
    return space.start if isinstance(space, Discrete) else space.bounds[0].astype(np.int32)


def _radices(spec: Spec) -> list[np.ndarray]:
    def radix(space: Space) -> Any:
        return space.n if isinstance(space, Discrete) else space.bounds[1] - space.bounds[0] + 1

    return [np.ravel(radix(space)).astype(int) for space in _entries(spec, spec.obs)]


def _width(features: Features, spec: Spec) -> int:
    spaces = _entries(spec, spec.obs)
    if not all(isinstance(space, Discrete) or space.bounded.all() for space in spaces):
        raise InputError(
            f"{type(features).__name__} needs bounds on every observation, and this environment "
            "declares none for some. Use MLP() as the network."
        )
    return sum(math.prod(space.shape) for space in spaces)


def _checked_size(features: Features, size: int) -> int:
    if size > MAX_FEATURES:
        raise InputError(
            f"{features} has over {MAX_FEATURES:,} features here. Use fewer, or MLP()."
        )
    return size


def _unit(spec: Spec, obs: PyTree) -> jax.Array:
    """One observation as a point in the unit cube."""

    def scaled(space: Space, x: jax.Array) -> jax.Array:
        # The middle of a state's share of the axis, so that rounding cannot change its group.
        return jnp.ravel(
            (x - space.start + 0.5) / space.n
            if isinstance(space, Discrete)
            else (space.to_unit(x) + 1) / 2
        )

    return jnp.clip(
        jnp.concatenate([*map(scaled, _entries(spec, spec.obs), _entries(spec, obs))]), 0, 1
    )
