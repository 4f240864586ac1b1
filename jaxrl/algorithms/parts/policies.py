"""The networks of algorithms that learn a stochastic policy."""

from typing import ClassVar

from jaxrl.algorithms.parts.configs import CriticConfig
from jaxrl.algorithms.parts.inputs import actor_torso, torso
from jaxrl.core.settings import setting
from jaxrl.core.spec import Spec
from jaxrl.networks.heads import Head, Policy


class PolicyConfig(CriticConfig):
    """A policy's spread, and its critic's pace."""

    scored_greedily: ClassVar[bool] = False

    initial_std: float = setting(
        1.0, doc="A Gaussian policy's first spread, where the bounds are -1 and 1.", low=1e-6
    )
    learn_std: bool = setting(
        True, doc="Learn that spread, or else keep it fixed.", structural=True
    )
    critic_rate_scale: float = setting(
        1.0, doc="The critic's learning rate, as a multiple of the policy's.", low=0
    )


def policy_network(spec: Spec, config: PolicyConfig) -> Policy:
    """From inputs to a distribution over actions, and the features that it came from."""
    return Policy(actor_torso(spec, config), spec, config.initial_std, config.learn_std)


def value_network(spec: Spec, config: PolicyConfig) -> Head:
    """From inputs to a state value."""
    return Head(torso(spec, config, config.critic_network), 1)
