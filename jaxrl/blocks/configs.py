"""The bases of algorithms' configs. The base that a config extends chooses its training loop."""

from typing import Any, ClassVar

import flax.linen as nn

from jaxrl.blocks.networks import default_network
from jaxrl.blocks.settings import Settings, setting
from jaxrl.blocks.spaces import PyTree, Spec, batch_shape, encode
from jaxrl.errors import InputError


class Config(Settings):
    """What every algorithm has."""

    scored_greedily: ClassVar[bool] = True  # False where the policy itself is stochastic

    num_envs: int = setting(8, doc="Parallel environments.", low=1, static=True)
    gamma: float = setting(0.99, doc="The discount.", low=0, high=1)
    network: nn.Module | None = setting(
        None, doc="From observations to features. The default suits the observation."
    )
    rescale_obs: bool = setting(False, doc="Map bounded observations to [-1, 1] for the network.")

    @property
    def runs_per_core(self) -> int:
        """How many runs to `vmap` on one CPU core. Networks are fastest one at a time."""
        return 1

    def torso(self, spec: Spec) -> nn.Module:
        """The configured network, or the default for these observations."""
        return default_network(spec) if self.network is None else self.network

    def inputs(self, spec: Spec, obs: PyTree) -> PyTree:
        """A batch of raw observations, checked and encoded for the network."""
        batch_shape("obs", spec.obs, obs, ("batch",))
        return encode(spec.obs, obs, self.rescale_obs)


class ReplayConfig(Config):
    """For algorithms that learn from `[batch, ...]` samples of a replay ring."""

    batch_size: int = setting(64, doc="Transitions in a minibatch.", low=1, static=True)
    buffer_size: int = setting(100_000, doc="Transitions kept in replay.", low=1, static=True)
    replay_ratio: float = setting(
        0.125, doc="Gradient updates per environment step.", low=1e-6, high=1e4, static=True
    )
    learning_starts: int = setting(
        1_000, doc="Environment steps before the first update.", low=0, static=True
    )
    n_step: int = setting(1, doc="Rewards summed before bootstrapping.", low=1, static=True)

    def validate(self) -> None:
        super().validate()
        if self.batch_size > self.buffer_size:
            raise InputError(
                f"batch_size ({self.batch_size}) is larger than buffer_size ({self.buffer_size}). "
                "Lower batch_size or raise buffer_size."
            )
        if self.n_step * self.num_envs > self.buffer_size:
            raise InputError(
                f"buffer_size ({self.buffer_size}) cannot hold n_step ({self.n_step}) steps of "
                f"num_envs ({self.num_envs}) environments. Raise buffer_size."
            )

    def step_at(self, updates: Any) -> Any:
        """The environment step that a run has reached after so many updates."""
        return self.learning_starts + updates / self.replay_ratio
