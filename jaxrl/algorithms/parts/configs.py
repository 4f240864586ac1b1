"""The bases of algorithms' configs. The base that a config extends chooses its training loop."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core.settings import Settings, field_types, setting
from jaxrl.core.spec import Spec
from jaxrl.errors import InputError
from jaxrl.networks import notation
from jaxrl.networks.adapters import check_network
from jaxrl.networks.recurrent import Recurrent
from jaxrl.rules import schedules


class Config(Settings):
    """What every algorithm has."""

    scored_greedily: ClassVar[bool] = True  # False where the policy itself is stochastic
    takes_memory: ClassVar[bool] = False
    values_each_action: ClassVar[bool] = False  # then an action's parts are chosen together
    default_layer_norm: ClassVar[bool] = False

    num_envs: int = setting(8, doc="Parallel environments.", low=1, static=True)
    gamma: float = setting(0.99, doc="The discount.", low=0, high=1)
    network: Any = setting(
        None,
        doc="From observations to features. The default suits the observation.",
        structural=True,
    )
    rescale_obs: bool = setting(
        False, doc="Map bounded observations to [-1, 1] for the network.", structural=True
    )

    normalize_obs: bool = setting(
        False, doc="Standardize observations by their running moments.", structural=True
    )

    def validate(self) -> None:
        super().validate()
        for name, network in vars(self).items():
            if isinstance(network, Recurrent):
                continue
            if name.endswith("network") and field_types(type(self))[name] == (Any,):
                check_network(name, network)
        if self.is_recurrent and not self.takes_memory:
            raise InputError(
                "This algorithm has no memory. Recurrent works in ppo, a2c, pqn and dqn."
            )

    @property
    def is_recurrent(self) -> bool:
        """Whether any of its networks has memory."""
        return any(isinstance(value, Recurrent) for value in vars(self).values())

    def hidden_from_actor(self, spec: Spec) -> tuple[str, ...]:
        """The entries of an observation that a policy must not see."""
        return ()

    @property
    def updates_per_call(self) -> int:
        """How many updates a call of `update` makes, at most."""
        return 1

    def structure(self) -> tuple[tuple[str, str], ...]:
        """The settings that a state must be used with, as text."""
        names = [f.name for f in dataclasses.fields(self) if f.metadata.get("structural")]
        return tuple((name, str(notation.write(getattr(self, name)))) for name in names)


class CriticConfig(Config):
    """For algorithms with a critic beside their actor."""

    critic_network: Any = setting(None, doc="The critic's torso, if not network.", structural=True)
    critic_only: tuple[str, ...] | None = setting(
        None,
        doc="Entries of a dict observation that the actor never sees. "
        "By default, any that the environment calls privileged.",
        structural=True,
    )

    def hidden_from_actor(self, spec: Spec) -> tuple[str, ...]:
        return spec.privileged if self.critic_only is None else self.critic_only


class EpsilonConfig(Settings):
    """A linear schedule for the chance of a random action."""

    values_each_action: ClassVar[bool] = True

    epsilon_start: float = setting(1.0, doc="Chance of a random action at first.", low=0, high=1)
    epsilon_end: float = setting(0.05, doc="That chance after epsilon_steps.", low=0, high=1)
    epsilon_steps: int = setting(
        20_000, doc="Environment steps over which it falls.", low=0, duration=True
    )

    def epsilon(self, step: Any, greedy: Any = False) -> jax.Array:
        """The chance of a random action at an environment step."""
        scheduled = schedules.linear(self.epsilon_start, self.epsilon_end, self.epsilon_steps, step)
        return jnp.where(greedy, 0.0, scheduled)


class SteppingConfig(Config):
    """For algorithms whose environments step on through the ends of episodes."""

    noise_period: int | None = setting(
        None, doc="Hold exploration noise for this many steps, to correlate it in time.", low=1
    )


class ReplayConfig(SteppingConfig):
    """For algorithms that learn from `[batch, ...]` samples of a replay ring."""

    batch_size: int = setting(64, doc="Transitions in a minibatch.", low=1, static=True)
    buffer_size: int = setting(100_000, doc="Transitions kept in replay.", low=1, static=True)
    share_frames: bool = setting(
        True,
        doc="Store each frame of large observations once. Where episodes last under about 10 "
        "steps, replay then keeps fewer than buffer_size.",
    )
    replay_ratio: float = setting(
        0.125, doc="Gradient updates per environment step.", low=1e-6, high=1e4, static=True
    )
    learning_starts: int = setting(
        1_000, doc="Environment steps before the first update.", low=0, static=True
    )
    n_step: int = setting(1, doc="Rewards summed before bootstrapping.", low=1, static=True)
    prioritized: bool = setting(False, doc="Replay transitions with large errors more often.")
    priority_exponent: float = setting(0.5, doc="The α of a priority, |error|**α.", low=0, high=1)
    importance_start: float = setting(0.4, doc="The first β of importance weights.", low=0, high=1)
    importance_steps: int = setting(
        100_000, doc="Environment steps over which β rises to 1.", low=0, duration=True
    )

    def validate(self) -> None:
        super().validate()
        if self.batch_size > self.buffer_size:
            raise InputError(
                f"batch_size ({self.batch_size}) is larger than buffer_size ({self.buffer_size}). "
                "Lower batch_size or raise buffer_size."
            )
        if (self.sequence_span or self.n_step) * self.num_envs > self.buffer_size:
            needed = (
                f"a sequence's {self.sequence_span}"
                if self.sequence_span
                else f"n_step ({self.n_step})"
            )
            raise InputError(
                f"buffer_size ({self.buffer_size}) cannot hold {needed} steps of "
                f"num_envs ({self.num_envs}) environments. Raise buffer_size."
            )

    @property
    def sequence_span(self) -> int | None:
        """The steps in each replayed sequence, or None where samples are single transitions."""
        return None

    @property
    def warm_up(self) -> int:
        """`learning_starts`, or later if the ring would not hold a sequence by then."""
        return max(self.learning_starts, (self.sequence_span or 0) * self.num_envs)

    def step_at(self, updates: Any) -> Any:
        """The environment step that a run has reached after so many updates."""
        return self.warm_up + updates / self.replay_ratio


class SequenceConfig(ReplayConfig):
    """For those that replay sequences when their network is `Recurrent`."""

    takes_memory: ClassVar[bool] = True

    sequence_length: int = setting(
        16,
        doc="With memory: steps learned from in each of batch_size sequences.",
        low=1,
        static=True,
    )
    burn_in: int = setting(
        8, doc="With memory: steps before those, which only refresh it.", low=0, static=True
    )

    @property
    def sequence_span(self) -> int | None:
        return self.burn_in + self.sequence_length + self.n_step - 1 if self.is_recurrent else None


class RolloutConfig(SteppingConfig):
    """For algorithms that learn from `[time, env, ...]` rollouts of their current policy."""

    rollout_length: int = setting(
        16, doc="Steps of each environment in a rollout.", low=1, static=True
    )

    @property
    def needs_next_action(self) -> bool:
        """Whether the loop must choose each action a step early, to fill in `next_action`."""
        return False


class OnlineConfig(RolloutConfig):
    """By default, learning after every step of a single environment."""

    num_envs: int = setting(1, doc="Parallel environments.", low=1, static=True)
    rollout_length: int = setting(1, doc="Steps of each between updates.", low=1, static=True)

    @property
    def updates_per_call(self) -> int:
        return self.num_envs * self.rollout_length


class EpisodeConfig(Config):
    """For algorithms that learn from whole episodes, `[time, episode, ...]`.

    A subclass says how many with `batch_episodes`, as a static setting or a property.
    """

    shared_luck = False  # as a setting, gives parallel environments the same random numbers
