"""A trained agent as a function of one observation, in plain arrays that `jax.export` can hold."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.algorithms.parts.inputs import completed
from jaxrl.core.spaces import PyTree
from jaxrl.core.transition import blank
from jaxrl.errors import InputError
from jaxrl.loops.actor import Actor
from jaxrl.networks.recurrent import Recurrent


def policy(actor: Actor, step: int) -> Callable[..., Any]:
    """See `Result.policy`."""
    task, config = actor.setup.task, actor.setup.config

    def batched(obs: PyTree) -> PyTree:
        spaces = task.spec.obs
        if isinstance(spaces, dict) and isinstance(obs, dict):
            spaces = {name: space for name, space in spaces.items() if name in obs}
        batch = jax.tree.map(lambda _, x: jnp.asarray(x)[None], spaces, obs)
        return completed(task.spec, batch, config)

    def choose(key: jax.Array, seen: PyTree) -> tuple[PyTree, PyTree]:
        actions, _ = actor.choose(key, seen, step)
        return actions, task.applied(jax.tree.map(lambda x: x[0], actions))

    def feed_forward(key: jax.Array, obs: PyTree) -> PyTree:
        return choose(key, batched(obs))[1]

    def recurrent(key: jax.Array, obs: PyTree, memory: Any = None, reward: Any = None) -> Any:
        if memory is None:
            raise InputError("This policy takes (key, obs, memory). Start from first_memory().")
        if (
            reward is None
            and isinstance(config.network, Recurrent)
            and config.network.previous_reward
        ):
            raise InputError("This policy also takes the reward that came with obs, or 0 at first.")
        before = jax.tree.unflatten(structure, [jnp.asarray(x)[None] for x in memory])
        if reward is not None:
            before = before.replace(reward=jnp.float32(reward)[None])
        obs = batched(obs)
        actions, applied = choose(key, before.seeing(obs))
        after = actor.remember(blank(task.spec, 1).replace(obs=obs, action=actions, memory=before))
        return applied, _plain(after)

    structure = jax.tree.structure(actor.first_memory(1))
    return recurrent if config.is_recurrent else feed_forward


def first_memory(actor: Actor) -> tuple[jax.Array, ...]:
    """See `Result.first_memory`."""
    if not actor.setup.config.is_recurrent:
        raise InputError("This policy has no memory. Call it as policy(key, obs).")
    return _plain(actor.first_memory(1))


def _plain(memory: Any) -> tuple[jax.Array, ...]:
    return tuple(x[0] for x in jax.tree.leaves(memory))
