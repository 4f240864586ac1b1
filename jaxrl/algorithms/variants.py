"""An algorithm that changes one thing about another."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxrl.algorithms import registry
from jaxrl.algorithms.parts.configs import Config
from jaxrl.algorithms.parts.contract import Algorithm, restart
from jaxrl.errors import InputError


class Extended(NamedTuple):
    """The state of a variant: its parent's, and its `own`."""

    agent: Any
    own: Any


def variant(
    name: str,
    config: type[Config],
    update: Callable[..., Any],
    init: Callable[..., Any] | None = None,
) -> Algorithm:
    """Register the algorithm whose config `config` extends, with another `update`.

    With `init(key, spec, config)`, it has a state of its own too, and `update` gets an `Extended`.
    """
    own = Algorithm(name, config, update, update, update)
    parent = registry.parent_of(own) if isinstance(config, type) else None
    if parent is None:
        raise InputError(f"A variant needs a subclass of an algorithm's Config, not {config!r}.")
    algorithm = dataclasses.replace(parent, name=name, Config=config, update=update)
    algorithm = algorithm if init is None else _extended(algorithm, init)
    registry.register(algorithm)
    return algorithm


def _extended(parent: Algorithm, own_init: Callable[..., Any]) -> Algorithm:
    def init(key: jax.Array, spec: Any, config: Any) -> Extended:
        agent_key, own_key = jax.random.split(key)
        return Extended(parent.init(agent_key, spec, config), own_init(own_key, spec, config))

    def on_agent(function: Any, position: int) -> Any:
        def call(*arguments: Any, **named: Any) -> Any:
            before, (state, *after) = arguments[:position], arguments[position:]
            return function(*before, state.agent, *after, **named)

        return function and call

    return dataclasses.replace(
        parent,
        init=init,
        act=on_agent(parent.act, 1),
        act_in_episode=on_agent(parent.act_in_episode, 1),
        value=on_agent(parent.value, 0),
        count_updates=on_agent(parent.count_updates, 0),
        first_memory=on_agent(parent.first_memory, 0),
        remember=on_agent(parent.remember, 0),
        restart=lambda state: Extended(parent.restart(state.agent), restart(state.own)),
    )
