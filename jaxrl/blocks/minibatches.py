"""Several shuffled passes over one rollout."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.blocks.configs import RolloutConfig
from jaxrl.blocks.settings import setting
from jaxrl.blocks.spaces import PyTree
from jaxrl.errors import InputError

S = TypeVar("S")


class MinibatchConfig(RolloutConfig):
    """For algorithms that reuse each rollout."""

    epochs: int = setting(4, doc="Passes over each rollout.", low=1, static=True)
    minibatches: int = setting(4, doc="Gradient updates in each pass.", low=1, static=True)

    def validate(self) -> None:
        super().validate()
        _minibatch_size(self.num_envs * self.rollout_length, self)

    @property
    def updates_per_iteration(self) -> int:
        return self.epochs * self.minibatches


def run_epochs(
    key: jax.Array,
    learn: Callable[[S, PyTree], tuple[S, Any]],
    state: S,
    samples: PyTree,
    config: MinibatchConfig,
) -> tuple[S, Any]:
    """Call `learn` on each minibatch of each pass over `samples`, and average its metrics."""
    count = len(jax.tree.leaves(samples)[0])
    orders = jax.vmap(lambda k: jax.random.permutation(k, count))(
        jax.random.split(key, config.epochs)
    )

    def on_rows(state: S, rows: jax.Array) -> tuple[S, Any]:
        return learn(
            state,
            jax.tree.map(lambda x: jnp.asarray(x).at[rows].get(mode="promise_in_bounds"), samples),
        )

    state, metrics = jax.lax.scan(
        on_rows, state, orders.reshape(-1, _minibatch_size(count, config))
    )
    return state, jax.tree.map(jnp.mean, metrics)


def _minibatch_size(count: int, config: MinibatchConfig) -> int:
    if count % config.minibatches:
        raise InputError(
            f"minibatches ({config.minibatches}) must divide the {count} steps of a rollout, "
            "which is num_envs times rollout_length."
        )
    return count // config.minibatches
