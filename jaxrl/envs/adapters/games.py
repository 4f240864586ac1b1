"""From one bare environment of a JAX suite to the environment contract."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core.environment import Environment, Step, strong
from jaxrl.core.masks import fitting_actions
from jaxrl.core.settings import checked_flag, is_traced
from jaxrl.core.spaces import PyTree, same_structure
from jaxrl.core.spec import Spec
from jaxrl.envs import declared
from jaxrl.errors import InputError
from jaxrl.xla.control import refill


class Move(NamedTuple):
    """One step of one environment, without any reset."""

    obs: PyTree
    state: PyTree
    reward: Any
    terminated: Any
    truncated: Any = False
    info: Any = None


class Game:
    """One environment that never resets itself. Each suite has a subclass.

    Attributes:
        actions: jaxrl's space for them.
        limit: The step at which jaxrl cuts an episode, if it has not ended.
        costly_reset: Whether an accelerator should rather wait for the host than pay for it.
    """

    env: Any
    actions: PyTree
    params: Any = None
    limit: int | None = None
    costly_reset = False
    privileged: tuple[str, ...] = ()

    def first(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        """An observation and a state."""
        raise NotImplementedError

    def move(self, key: jax.Array, state: PyTree, action: PyTree, params: Any) -> Move:
        raise NotImplementedError

    def draw(self, state: PyTree, params: Any) -> Any:
        raise NotImplementedError

    def time_limit(self, params: Any) -> Any:
        return self.limit

    def observed(self, shapes: PyTree) -> PyTree:
        """The spaces of observations with these shapes."""
        return declared.observation_space(None, shapes, False)


class Played(Environment):
    """A batch of games. Its state is theirs, and each episode's steps so far."""

    game: Game = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return self.recipe["env"] if self.recipe else type(self.game.env).__name__

    @property
    def time_limit(self) -> int | None:
        limit = self.game.time_limit(self.params)
        return None if limit is None or is_traced(limit) else int(limit)

    @property
    def layers(self) -> list[Any]:
        if self.recipe:
            return [self.name, dict(sorted(self.recipe["env_arguments"].items()))]
        return [self.game.env, self.game.limit]

    def with_params(self, params: Any) -> "Played":
        if not same_structure(params, self.params):
            raise InputError("That parameter sets a size. Give it as a constructor's argument.")
        return self.replace(params=params)

    def begin(self, key: jax.Array, count: int, clock: Any) -> tuple[PyTree, PyTree]:
        return self._fresh(self._keys(key, count))

    def advance(self, key: jax.Array, state: PyTree, action: PyTree) -> Step:
        inner, time = state
        move_keys, reset_keys = (self._keys(one, len(time)) for one in jax.random.split(key))
        move = jax.vmap(lambda *x: _move(self.game, *x, self.params))(move_keys, inner, action)
        terminated, truncated = move.terminated != 0, move.truncated != 0
        if self.game.limit is not None:
            truncated |= time + 1 >= self.game.limit
        obs, state = refill(
            terminated | truncated,
            lambda rows: self._fresh(reset_keys[rows]),
            (move.obs, (move.state, time + 1)),
            self.game.costly_reset,
        )
        return Step(obs, state, move.reward, terminated, truncated, move.obs, move.info or {})

    def draw(self, state: PyTree) -> Any:
        return self.game.draw(state[0], self.params)

    def _fresh(self, keys: jax.Array) -> tuple[PyTree, PyTree]:
        obs, state = jax.vmap(lambda key: _first(self.game, key, self.params))(keys)
        return obs, (state, jnp.zeros(len(keys), jnp.int32))

    def _keys(self, key: jax.Array, count: int) -> jax.Array:
        """Plain ones, which every suite can keep in its state."""
        bits = jax.random.bits(key, (1 if self.shared_luck else count, 2), jnp.uint32)
        return jnp.broadcast_to(bits, (count, 2))


def played(game: Game) -> Played:
    """The task, after tracing a reset. That trace is kept for its programs."""
    obs, _ = _first.eval_shape(game, jnp.zeros(2, jnp.uint32), game.params)
    obs = game.observed(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), obs))
    hidden = tuple(name for name in game.privileged if isinstance(obs, dict) and name in obs)
    return Played(
        game.params, Spec(obs, fitting_actions(obs, game.actions), privileged=hidden), game
    )


@functools.partial(jax.jit, static_argnums=0)
def _first(game: Game, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
    return strong(game.first(key, params))


@functools.partial(jax.jit, static_argnums=0)
def _move(game: Game, key: jax.Array, state: PyTree, action: PyTree, params: Any) -> Move:
    move = game.move(key, jax.tree.map(lambda x: x, state), action, params)  # some edit its dicts
    obs, state = _first.eval_shape(game, key, params)

    def like_first(first: Any, x: Any) -> jax.Array:
        return jnp.asarray(x, first.dtype).reshape(first.shape)

    obs, state = jax.tree.map(like_first, (obs, state), move[:2])
    return move._replace(obs=obs, state=state)


def check_download(name: str, what: str, download: Any) -> None:
    """Refuse a task that would download something, unless the user has asked for that."""
    if not checked_flag("download", download):
        raise InputError(
            f"{name} would download {what}. To allow that, give make_env download=True, "
            "or add --env-arg download=true."
        )
