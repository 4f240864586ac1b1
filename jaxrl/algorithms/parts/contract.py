"""What the loops need from an algorithm."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from optax.schedules._inject import WrappedScheduleState  # of `inject_hyperparams`

from jaxrl.algorithms.parts.configs import Config, EpsilonConfig
from jaxrl.core.spec import Spec
from jaxrl.networks.optimizers import OptimizerConfig

OPTAX_CLOCKS = optax.ScaleByScheduleState, WrappedScheduleState


class TrainState(struct.PyTreeNode):
    """A state whose `clocks` name the counters that its schedules read."""

    clocks: ClassVar[tuple[str, ...]] = ()

    def restart(self) -> Self:
        """With its own schedules at their start."""
        return self.replace(**{name: jnp.zeros_like(getattr(self, name)) for name in self.clocks})

    def cut_episodes(self) -> Self:
        """Without whatever it keeps of running episodes, since new ones take their place."""
        return self


def cut_episodes(state: Any) -> Any:
    """`state` after the `cut_episodes` of each outermost `TrainState` in it."""

    def is_state(part: Any) -> bool:
        return isinstance(part, TrainState)

    return jax.tree.map(lambda x: x.cut_episodes() if is_state(x) else x, state, is_leaf=is_state)


def restart(state: Any) -> Any:
    """`state` with the clocks of every `TrainState` and optax schedule in it at zero."""

    def restarted(part: Any) -> Any:
        if isinstance(part, OPTAX_CLOCKS):
            return part._replace(count=jnp.zeros_like(part.count))
        if not isinstance(part, TrainState):
            return part
        return jax.tree.map(restart, part, is_leaf=lambda x: x is not part).restart()

    kinds = TrainState, *OPTAX_CLOCKS
    return jax.tree.map(restarted, state, is_leaf=lambda x: isinstance(x, kinds))


def schedules(spec: Spec, config: Config, step: Any) -> dict[str, Any]:
    """The learning rate and ε at an environment step, where the config sets them."""
    values = {"epsilon": config.epsilon(step)} if isinstance(config, EpsilonConfig) else {}
    if isinstance(config, OptimizerConfig) and not config.has_own_rate:
        values["learning_rate"] = config.rate * config.decay(step)
    return values


def with_metrics(metrics: Any, **more: Any) -> Any:
    """`metrics` and `more`. They become a dict if their own type has no room for those."""
    if isinstance(metrics, dict):
        return {**metrics, **more}
    return (
        metrics._replace(**more)
        if more.keys() <= set(metrics._fields)
        else {**metrics._asdict(), **more}
    )


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """An algorithm's pure functions, with the signatures that `jaxrl.dqn` shows.

    Attributes:
        value: Optional. The predicted return, which evaluation reports beside the real one.
        act_in_episode: Optional, where each episode of a batch has its own policy, as in `cem`.
        count_updates: From a state to its updates so far. Without it, each call of `update` counts
            as one, or as the minibatch steps that its config asks for.
        restart: From a state to the same with its schedules at their start, for fine-tuning.
        schedules: From a spec, a config and a step to logged values, such as the learning rate.
        priority: For prioritized replay, the metric that holds each sample's error.
        runs_per_core: From a spec and a config to the runs that `train` vmaps on a CPU core.
        first_memory: With `remember`, for a `Recurrent` network. `jaxrl.dqn` shows both.
    """

    name: str
    Config: type[Config]
    init: Callable[[jax.Array, Spec, Any], Any]
    act: Callable[..., Any]
    update: Callable[..., Any]
    value: Callable[..., jax.Array] | None = None
    act_in_episode: Callable[..., Any] | None = None
    _: dataclasses.KW_ONLY
    count_updates: Callable[[Any], jax.Array] | None = None
    restart: Callable[[Any], Any] = restart
    schedules: Callable[[Spec, Any, Any], dict[str, Any]] = schedules
    priority: str | None = None
    runs_per_core: Callable[[Spec, Any], int] | None = None
    first_memory: Callable[[Any, Any, int], Any] | None = None
    remember: Callable[[Any, Any, Any], Any] | None = None


def own_updates(state: Any) -> jax.Array:
    """`count_updates`, for a state that has them as `updates`."""
    return state.updates
