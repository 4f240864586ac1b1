"""From a config and a spec to a network's torso and its inputs."""

import dataclasses
from typing import Any

import flax.linen as nn

from jaxrl.algorithms.parts.configs import Config
from jaxrl.core.spaces import PyTree, Spec, batch_shape, encode, zeros
from jaxrl.errors import InputError
from jaxrl.networks.adapters import as_module
from jaxrl.networks.normalization import NormalizerConfig, Standardized
from jaxrl.networks.torsos import default_network


def bind(spec: Spec, config: Config, kind: type[Config]) -> Spec:
    """The spec for a new state, which remembers its wiring, after checking `init`'s arguments."""
    if not isinstance(spec, Spec):
        raise InputError(f"init needs a Spec, such as jaxrl.env_spec(env), not {type(spec)}.")
    if not isinstance(config, kind):
        wanted = f"{kind.__module__.rpartition('.')[2]}.Config()"
        raise InputError(f"init needs a {wanted}, or a preset's .config, not {type(config)}.")
    return dataclasses.replace(spec, wiring=config.wiring())


def torso(spec: Spec, config: Config, chosen: Any = None) -> nn.Module:
    """The `chosen` network, or else the config's, or else the default for these observations."""
    network = next((x for x in (chosen, config.network) if x is not None), None)
    module = default_network(spec) if network is None else as_module(network)
    is_standardized = config.normalize_obs and not isinstance(config, NormalizerConfig)
    return Standardized(module) if is_standardized else module


def check(spec: Spec, obs: PyTree, config: Config) -> None:
    """Refuse a misshapen batch, or another config's state, whose surplus flax would ignore."""
    mine = dict(config.wiring())
    for name, built in spec.wiring:
        if mine.get(name) != built:
            raise InputError(
                f"This state was built with {name}={built}, but the config has "
                f"{mine.get(name)}. Use the state's own config, such as result.config(run)."
            )
    batch_shape("obs", spec.obs, obs, ("batch",))


def encoded(spec: Spec, obs: PyTree, config: Config) -> PyTree:
    """A batch of raw observations, checked and encoded for a network."""
    check(spec, obs, config)
    return encode(spec.obs, obs, config.rescale_obs)


def example(spec: Spec, config: Config) -> PyTree:
    """Inputs to initialize a network with."""
    return encoded(spec, zeros(spec.obs, 1), config)
