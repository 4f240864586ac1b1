"""From a config and a spec to a network's torso and its inputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax

from jaxrl.algorithms.parts.configs import Config
from jaxrl.algorithms.parts.sequences import nothing_seen
from jaxrl.core import masks
from jaxrl.core.memory import Seen, bare, on_obs
from jaxrl.core.spaces import PyTree, batch_shape, encode, zeros
from jaxrl.core.spec import Spec
from jaxrl.errors import InputError, unknown
from jaxrl.networks.adapters import as_module
from jaxrl.networks.normalization import NormalizerConfig, Standardized
from jaxrl.networks.recurrent import Recurrent
from jaxrl.networks.torsos import Without, default_network, without
from jaxrl.xla.spreading import spread


def bind(spec: Spec, config: Config, kind: type[Config]) -> Spec:
    """The spec for a new state, with its structure, after checking `init`'s arguments."""
    if not isinstance(spec, Spec):
        raise InputError(f"init needs a Spec, such as jaxrl.env_spec(env), not {type(spec)}.")
    if not isinstance(config, kind):
        wanted = f"{kind.__module__.rpartition('.')[2]}.Config()"
        raise InputError(f"init needs a {wanted}, or a preset's .config, not {type(config)}.")
    masks.check(spec)
    if hidden := config.hidden_from_actor(spec):
        if not isinstance(spec.obs, Mapping):
            raise InputError("critic_only names entries of a dict observation, and this is none.")
        for name in set(hidden) - spec.obs.keys():
            raise unknown("entry of the observation", name, spec.obs)
        if masks.MASK in hidden or spec.obs.keys() <= set(hidden):
            raise InputError(f"critic_only must leave the actor an entry, and any {masks.MASK}.")
    return dataclasses.replace(spec, structure=config.structure())


def torso(
    spec: Spec, config: Config, chosen: Any = None, hidden: tuple[str, ...] = ()
) -> nn.Module:
    """The `chosen` network, or else the config's, or else the default for these observations.

    It never sees the `hidden` entries.
    """
    network = next((x for x in (chosen, config.network) if x is not None), None)
    inner = network.torso if isinstance(network, Recurrent) else network
    if inner is None:
        shown = without(hidden, masks.without_mask(spec, spec.obs))
        module = default_network(shown, config.default_layer_norm)
    else:
        module = as_module(inner)
    if config.normalize_obs and not isinstance(config, NormalizerConfig):
        module = Standardized(module)
    module = Without(module, hidden) if hidden else module
    return network.around(module, spec) if isinstance(network, Recurrent) else module


def actor_torso(spec: Spec, config: Config) -> nn.Module:
    """The `torso` of a policy."""
    return torso(spec, config, hidden=config.hidden_from_actor(spec))


def check(spec: Spec, obs: PyTree, config: Config) -> None:
    """Refuse a misshapen batch, or another config's state, whose surplus flax would ignore."""
    mine = dict(config.structure())
    for name, built in spec.structure:
        if mine.get(name) != built:
            raise InputError(
                f"This state was built with {name}={built}, but the config has "
                f"{mine.get(name)}. Use the state's own config, such as result.config(run)."
            )
    if config.is_recurrent and not isinstance(obs, Seen):
        raise InputError("A Recurrent network takes memory.seeing(obs). See first_memory.")
    (count,) = batch_shape("obs", spec.obs, bare(obs), ("batch",))
    if isinstance(obs, Seen) and obs.memory.fresh.shape != (count,):
        raise InputError(f"The memory must be that of {count} environments, as obs is.")


def encoded(spec: Spec, obs: PyTree, config: Config) -> PyTree:
    """A batch of raw observations, checked and encoded for a network."""
    check(spec, obs, config)
    obs = on_obs(spread, obs)
    return on_obs(lambda x: masks.with_flags(spec, encode(spec.obs, x, config.rescale_obs), x), obs)


def completed(spec: Spec, obs: PyTree, config: Config) -> PyTree:
    """A batch for an actor, with zeros for any absent entries that only a critic would read."""
    if not (hidden := config.hidden_from_actor(spec)) or not isinstance(bare(obs), Mapping):
        return obs
    spaces = {name: spec.obs[name] for name in hidden}
    return on_obs(lambda x: {**zeros(spaces, len(jax.tree.leaves(x)[0])), **x}, obs)


def actor_inputs(spec: Spec, obs: PyTree, config: Config) -> PyTree:
    """`encoded`, for an `actor_torso`."""
    return encoded(spec, completed(spec, obs, config), config)


def example(spec: Spec, config: Config) -> PyTree:
    """Inputs to initialize a network with."""
    obs = nothing_seen(spec, 1) if config.is_recurrent else zeros(spec.obs, 1)
    return encoded(spec, obs, config)
