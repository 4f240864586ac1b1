"""What the loops need from an environment."""

import contextlib
import fnmatch
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core.spaces import PyTree, zeros
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition
from jaxrl.errors import unknown


class Step(NamedTuple):
    """What one step of a batch of environments gives. Every array leads with the batch's axis.

    Attributes:
        obs: To act on next. Where an episode ended, it and `state` are those of a fresh one.
        final_obs: What the step led to, before any such reset.
        terminated: The episode ended for good.
        truncated: A time limit cut it.
        info: Entries for `log_info`. If there is an `original_reward`, reported returns sum that.
    """

    obs: PyTree
    state: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    final_obs: PyTree
    info: dict[str, Any]


class Envs(NamedTuple):
    """Parallel environments, each partway through an episode, and a recurrent agent's `memory`."""

    obs: PyTree
    state: PyTree
    episode_return: jax.Array
    episode_length: jax.Array
    memory: Any = None


class Episodes(NamedTuple):
    """Returns and lengths, which count where `ended` is true. So do the columns of `info`."""

    ended: jax.Array
    returns: jax.Array
    lengths: jax.Array
    info: jax.Array | None = None


class Recipe(dict[str, Any]):
    """How a config file asks for a task. It has no part in what is compiled."""

    def __hash__(self) -> int:  # type: ignore[override]
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe)


class Environment(struct.PyTreeNode):
    """A batch of environments as pure functions. A subclass defines `begin` and `advance`.

    Attributes:
        params: A dataclass of numbers that can be traced and swept, or None.
        shared_luck: Whether all environments should get the same random numbers.
        logged: The entries of `info` that `log_info` chose.
        is_outside: Whether it runs outside JAX, so that its state cannot be stored or restored.
    """

    params: Any
    spec: Spec = struct.field(pytree_node=False)
    shared_luck: bool = struct.field(pytree_node=False, default=False, kw_only=True)
    logged: tuple[str, ...] = struct.field(pytree_node=False, default=(), kw_only=True)
    recipe: Recipe | None = struct.field(pytree_node=False, default=None, kw_only=True)
    is_outside: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """As presets and reports call it."""
        return type(self).__name__

    @property
    def time_limit(self) -> int | None:
        """The most steps that an episode can take, if that is known."""
        return None

    @property
    def layers(self) -> list[Any]:
        """The objects whose classes and arguments make this task what it is, innermost first."""
        return [self.replace(params=None)]

    @property
    def lanes(self) -> int | None:
        """The size of every batch, if that is fixed."""
        return None

    @property
    def is_single(self) -> bool:
        """Whether there is only one batch, which every run and evaluation must take in turn."""
        return False

    def begin(self, key: jax.Array, count: int, clock: Any) -> tuple[PyTree, PyTree]:
        """The observations and states of `count` fresh episodes, after `clock` steps of each."""
        raise NotImplementedError

    def advance(self, key: jax.Array, state: PyTree, action: PyTree) -> Step:
        """One step of every environment."""
        raise NotImplementedError

    def end(self, state: PyTree) -> None:
        """Release whatever a batch holds outside JAX."""

    def session(self, runs: int = 1, cores: int = 1) -> contextlib.AbstractContextManager[None]:
        """Surrounds the work of `runs` on `cores`. Then closes all, and raises any `error`."""
        return contextlib.nullcontext()

    def error(self) -> BaseException | None:
        """What it has raised in this `session`. Every step since is worthless."""
        return None

    def has_failed(self, state: PyTree) -> Any:
        """Whether a batch's last step came after an `error`."""
        return False

    def for_drawing(self) -> Self:
        """The same task, made so that it can `draw`."""
        return self

    def draw(self, state: PyTree) -> Any:
        """One environment's state as `[height, width, 3]` bytes, or None without a renderer."""
        return None

    def with_params(self, params: Any) -> Self:
        """The same environment under other parameters, which may be traced."""
        return self.replace(params=params)

    def applied(self, action: Any) -> PyTree:
        """An agent's actions as `advance` receives them."""
        return self.spec.applied(action)

    def reset(self, key: jax.Array, count: int, clock: Any = 0) -> Envs:
        """`begin`, with the episodes' running totals."""
        obs, state = self.begin(key, count, clock)
        return Envs(self._typed(obs), strong(state), jnp.zeros(count), jnp.zeros(count, jnp.int32))

    def step(self, key: jax.Array, envs: Envs, action: Any) -> tuple[Envs, Transition, Episodes]:
        """`advance`, as the loops see it: in stable dtypes, with whole transitions."""
        step = self.advance(key, envs.state, self.applied(action))

        def per_env(x: Any, dtype: Any = jnp.float32) -> jax.Array:
            return jnp.asarray(x, dtype).reshape(len(envs.episode_return))

        flags = per_env(step.terminated, bool), per_env(step.truncated, bool)
        transition = Transition(
            envs.obs, action, per_env(step.reward), self._typed(step.final_obs), *flags
        )
        returns = envs.episode_return + per_env(step.info.get("original_reward", step.reward))
        logged = [per_env(_flat(step.info)[name]) for name in self.logged]
        info = jnp.stack(logged, 1) if logged else None
        episodes = Episodes(transition.done, returns, envs.episode_length + 1, info)
        running = [jnp.where(episodes.ended, 0, x) for x in (episodes.returns, episodes.lengths)]
        return Envs(self._typed(step.obs), strong(step.state), *running), transition, episodes

    def logging(self, patterns: tuple[str, ...]) -> Self:
        """Logs the entries of `info` that match a shell pattern. Nested names join by "/"."""
        if not patterns:
            return self
        names = self.info_names()
        for pattern in patterns:
            if not fnmatch.filter(names, pattern):
                raise unknown("number in the environment's info", pattern, names)
        chosen = (name for pattern in patterns for name in fnmatch.filter(names, pattern))
        return self.replace(logged=tuple(dict.fromkeys(chosen)))

    def info_names(self) -> list[str]:
        """The entries of `info` that are one number for each environment."""

        def first_info(task: Environment, key: jax.Array) -> Any:
            action = task.applied(zeros(self.spec.action, 1))
            return task.advance(key, task.reset(key, 1).state, action).info

        info = _flat(jax.eval_shape(first_info, self, jax.random.key(0)))
        return [name for name, x in info.items() if x.size == 1 and name != "final_observation"]

    def _typed(self, obs: PyTree) -> PyTree:
        return jax.tree.map(lambda space, x: jnp.asarray(x, space.dtype), self.spec.obs, obs)


def _flat(info: PyTree) -> dict[str, Any]:
    named = jax.tree.leaves_with_path(info)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in named}


def strong(tree: PyTree) -> PyTree:
    """`tree` without weak types, which would change after a step and compile a loop twice."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)
