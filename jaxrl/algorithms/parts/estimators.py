"""One interface to value functions, whether a table, linear features or a network."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl import rules
from jaxrl.algorithms.parts import contract
from jaxrl.algorithms.parts.configs import Config
from jaxrl.algorithms.parts.inputs import check, encoded, example, torso
from jaxrl.core.masks import only_legal
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, merge_axes
from jaxrl.errors import InputError
from jaxrl.networks import optimizers
from jaxrl.networks.adapters import check_network
from jaxrl.networks.features import Features, Table, is_finite
from jaxrl.networks.heads import Head
from jaxrl.networks.optimizers import Learner, OptimizerConfig
from jaxrl.networks.variables import apply
from jaxrl.xla.control import scan

LANES = 64


class EstimatorConfig(OptimizerConfig, Config):
    """Tables and linear features take plain SGD steps on `δ²/2`, as in the textbook."""

    network: Features | Any = setting(
        None,
        doc="Table(), Aggregation(), TileCoding(), Fourier() or a network. "
        "By default a table where there are finitely many states.",
        structural=True,
    )
    learning_rate: float | None = setting(  # type: ignore[assignment]
        None, doc="The step size α. By default one that suits the network.", low=0
    )
    optimizer: Literal["adam", "rmsprop", "sgd"] | Any = setting(
        None, doc="For a network: adam (the default), rmsprop, sgd, or one from optax."
    )
    max_grad_norm: float | None = setting(
        None, doc="For a network: the norm to clip to.", low=1e-12
    )

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.network, Features):
            check_network("network", self.network)


def schedules(spec: Spec, config: EstimatorConfig, step: Any) -> dict[str, Any]:
    """Those of any algorithm, where linear features bring their own default rate."""
    estimator = Estimator(spec, 1, config)
    own = {"learning_rate": estimator.step_size(step)} if estimator.is_linear else {}
    return contract.schedules(spec, config, step) | own


def approximator(spec: Spec, config: EstimatorConfig) -> Any:
    """The config's features or network. By default a table, where the states are finite."""
    if config.network is None and is_finite(spec):
        return Table()
    return config.network if isinstance(config.network, Features) else torso(spec, config)


def runs_per_core(spec: Spec, config: EstimatorConfig) -> int:
    """A linear update is so small that its overheads dominate, unless runs share them."""
    features = approximator(spec, config)
    return LANES if isinstance(features, Features) and features.size(spec) <= 2**16 else 1


# For the `Algorithm` of each method that uses an estimator.
DECLARATIONS: dict[str, Any] = {
    "count_updates": contract.own_updates,
    "schedules": schedules,
    "runs_per_core": runs_per_core,
}


class Metrics(NamedTuple):
    """`td_error` is each sample's target minus its estimate, and `loss` half its mean square."""

    loss: jax.Array
    td_error: jax.Array


class Estimator(NamedTuple):
    """The functions of a value estimate with `outputs` values for each state."""

    spec: Spec
    outputs: int
    config: EstimatorConfig

    @property
    def is_linear(self) -> bool:
        return isinstance(approximator(self.spec, self.config), Features)

    def init(self, key: jax.Array) -> Learner:
        """Zeros for linear features, and random weights for a network."""
        spec, outputs, config = self
        if not self.is_linear:
            params = self._network.init(key, example(spec, config))
            return optimizers.learner(params, config)
        if (
            config.optimizer not in (None, "sgd")
            or config.max_grad_norm is not None
            or config.weight_decay is not None
            or config.normalize_obs
        ):
            raise InputError(
                "Tables and linear features use plain SGD: "
                "unset optimizer, max_grad_norm, weight_decay and normalize_obs."
            )
        return Learner(jnp.zeros((approximator(spec, config).size(spec), outputs)), None)

    def values(self, params: PyTree, obs: PyTree) -> jax.Array:
        """`[batch, outputs]`."""
        if not self.is_linear:
            return jnp.asarray(apply(self._network, params, encoded(self.spec, obs, self.config)))
        rows, features = self._active(obs)
        return (params.at[rows].get(mode="promise_in_bounds") * features[..., None]).sum(1)

    def action_values(self, params: PyTree, obs: PyTree) -> jax.Array:
        """`values`, with minus infinity for actions that a state does not offer."""
        q, states = only_legal(self.values(params, obs), self.spec, obs), self.spec.states
        if states is None or states.action_counts is None:
            return q
        offered = jnp.array(states.action_counts)[jax.vmap(states.index)(obs)]
        return jnp.where(np.arange(self.outputs) < offered[:, None], q, -jnp.inf)

    def step_size(self, step: Any) -> Any:
        """The α of a table or of linear features, at an environment step."""
        rate = self.config.learning_rate
        rate = approximator(self.spec, self.config).step_size if rate is None else rate
        return rate * self.config.decay(step)

    def move_toward(
        self,
        learner: Learner,
        obs: PyTree,
        action: Any,
        target: Any,
        weight: Any,
        step: Any,
        key: Any = None,
    ) -> tuple[Learner, jax.Array]:
        """One semi-gradient step toward a batch of targets, and their TD errors before it."""
        config, weight = self.config, 1.0 if weight is None else weight

        def loss(params: PyTree, target: jax.Array) -> tuple[jax.Array, jax.Array]:
            error = target - rules.value_of(self.values(params, obs), action)
            return jnp.mean(weight * error**2) / 2, error

        if not self.is_linear:
            key = jax.random.key(0) if key is None else key  # for dropout
            moved, error, _ = optimizers.descend(
                key, learner, lambda x: loss(x, target), config, step
            )
            # With nothing to learn from, momentum must not move the weights either.
            return optax.tree.where(jnp.any(weight != 0), moved, learner), error
        # The same gradient, written for the few weights where it is not zero.
        _, error = loss(learner.params, target)
        rate = self.step_size(step)
        rows, features = self._active(obs)
        change = (rate * weight * error / len(error))[:, None] * features
        change = jnp.where(jnp.reshape(weight, (-1, 1)) == 0, 0, change)  # even if it is NaN
        params = learner.params.at[rows, action[:, None]].add(change, mode="promise_in_bounds")
        return Learner(params, None), error

    def sweep[S](
        self,
        learn: Callable[[S, Any], tuple[S, jax.Array]],
        state: S,
        rollout: Transition,
        *more: Any,
    ) -> tuple[S, Metrics]:
        """Learn from `[time, env]` samples: a network from all at once, others one at a time.

        `learn(state, (batch, *more))` returns the new state and the batch's TD errors.
        """
        samples = merge_axes((rollout, *more))
        if not self.is_linear or np.size(rollout.reward) == 1:
            state, error = learn(state, samples)
        else:
            state, error = scan(learn, state, jax.tree.map(lambda x: x[:, None], samples))
        return state, Metrics(jnp.mean(error**2) / 2, error.reshape(np.shape(rollout.reward)))

    @property
    def _network(self) -> Head:
        return Head(approximator(self.spec, self.config), self.outputs)

    def _active(self, obs: PyTree) -> tuple[jax.Array, jax.Array]:
        check(self.spec, obs, self.config)
        return jax.vmap(lambda one: approximator(self.spec, self.config).active(self.spec, one))(
            obs
        )
