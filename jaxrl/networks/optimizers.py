"""Gradient steps built from a config's traced values, so that sweeps share one program."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.core.settings import Settings, is_traced, setting
from jaxrl.core.spaces import PyTree
from jaxrl.errors import InputError
from jaxrl.networks.variables import gradients, weights_of, with_weights
from jaxrl.rules import schedules
from jaxrl.xla.control import when

DEFAULT_RATE = 1e-3
OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    # eps_root is too small to change a step, but keeps meta-gradients finite.
    "adam": functools.partial(optax.adam, eps_root=1e-30),
    "rmsprop": optax.rmsprop,
    "sgd": optax.sgd,
}


class OptimizerConfig(Settings):
    """How gradients become steps."""

    measuring: ClassVar[Any] = True  # see `measuring_if`

    optimizer: Literal["adam", "rmsprop", "sgd"] | Any = setting(
        "adam",
        doc="adam, rmsprop or sgd. In Python also an optax transformation, "
        "or a function from the learning rate to one.",
    )
    learning_rate: float = setting(DEFAULT_RATE, doc="The optimizer's step size.", low=0)
    decay_steps: int | None = setting(
        None,
        doc="Environment steps over which the learning rate falls linearly to 0.",
        low=1,
        duration=True,
    )
    rate_after_decay: float = setting(
        0.1, doc="The share of it with which any training past decay_steps goes on.", low=0, high=1
    )
    weight_decay: float | None = setting(
        None, doc="Each step shrinks weight matrices by this times the learning rate.", low=0
    )
    max_grad_norm: float | None = setting(
        10.0, doc="Gradients are scaled down to this global norm; none for no clipping.", low=1e-12
    )

    def decay(self, step: Any) -> Any:
        """The share of the learning rate that is left at an environment step."""
        if self.decay_steps is None:
            return 1.0
        falling = schedules.linear(1.0, 0.0, self.decay_steps, step)
        return jnp.where(step < self.decay_steps, falling, self.rate_after_decay)

    @property
    def rate(self) -> Any:
        """`learning_rate`, which the classic value methods may leave unset."""
        return DEFAULT_RATE if self.learning_rate is None else self.learning_rate

    @property
    def has_own_rate(self) -> bool:
        """Whether the optimizer came ready-made, with a rate that cannot be read."""
        return isinstance(self.optimizer, optax.GradientTransformation)

    def validate(self) -> None:
        super().validate()
        if self.has_own_rate:
            if self.weight_decay is not None:
                raise InputError("weight_decay needs the learning rate. Put it in your optimizer.")
            rate = self.learning_rate
            if is_traced(rate) or np.any(rate != type(self).learning_rate):
                raise InputError(
                    "learning_rate would be ignored, because optimizer has its own. Pass a "
                    "function of the learning rate instead, such as optimizer=optax.sgd."
                )
        elif not isinstance(self.optimizer, str | None) and not callable(self.optimizer):
            raise InputError(
                f"optimizer must be a name or come from optax, not {self.optimizer!r}."
            )


class Learner(NamedTuple):
    """A network's variables and their optimizer's state."""

    params: PyTree
    opt_state: optax.OptState


def learner(params: PyTree, config: OptimizerConfig) -> Learner:
    """Weights that are ready to be trained."""
    return Learner(params, _transformation(config).init(weights_of(params)))


def step(
    learner: Learner, grads: PyTree, config: OptimizerConfig, env_step: Any, rate_scale: Any = 1.0
) -> Learner:
    """One step against `grads`, at `rate_scale` times the rate that the decay has reached."""
    params, opt_state, grads = weights_of(learner.params), learner.opt_state, weights_of(grads)
    if config.max_grad_norm is not None:
        squared_norm = optax.tree.norm(grads, squared=True)
        # Clamping before the root keeps the derivative finite where gradients vanish.
        scale = config.max_grad_norm / jnp.sqrt(jnp.maximum(squared_norm, config.max_grad_norm**2))
        grads = optax.tree.scale(scale, grads)
    updates, opt_state = _transformation(config).update(grads, opt_state, params)
    if config.weight_decay is not None:  # apart from the gradient, as in AdamW
        shrink = config.rate * config.weight_decay
        updates = jax.tree.map(lambda u, x: u - shrink * x if x.ndim > 1 else u, updates, params)
    rate_scale *= config.decay(env_step)
    return Learner(
        with_weights(learner.params, optax.tree.add_scale(params, rate_scale, updates)), opt_state
    )


def descend(
    key: jax.Array,
    learner: Learner,
    loss: Any,
    config: OptimizerConfig,
    env_step: Any,
    rate_scale: Any = 1.0,
) -> tuple[Learner, Any, jax.Array]:
    """One `step` down `loss(params) -> (total, metrics)`, its metrics and its gradient's `norm`."""
    grads, params, metrics = gradients(key, loss, learner.params)
    moved = step(learner._replace(params=params), grads, config, env_step, rate_scale)
    return moved, metrics, norm(grads, config)


def measuring_if(due: jax.Array, config: OptimizerConfig) -> OptimizerConfig:
    """`config`, under which `norm` may give 0 unless it is `due`. That saves a pass over them all.

    This is no setting, so any copy of the config measures always.
    """
    marked = copy.copy(config)
    object.__setattr__(marked, "measuring", due)
    return marked


def norm(grads: PyTree, config: OptimizerConfig) -> jax.Array:
    """The gradients' global norm before clipping, as a diagnostic."""
    grads = jax.lax.stop_gradient(grads)
    if config.max_grad_norm is not None:  # the very sum that clipping needs, so it is free
        return jnp.sqrt(optax.tree.norm(grads, squared=True))
    return when(config.measuring, lambda: jnp.float32(optax.tree.norm(grads)), jnp.float32(0))


def _transformation(config: OptimizerConfig) -> optax.GradientTransformation:
    if isinstance(config.optimizer, optax.GradientTransformation):
        return config.optimizer
    build = config.optimizer or "adam"  # the classic value methods leave it unset
    built = (OPTIMIZERS[build] if isinstance(build, str) else build)(config.rate)
    if not isinstance(built, optax.GradientTransformation):
        raise InputError("optimizer must make an optax transformation. Put a schedule inside one.")
    return built
