"""An agent's interface to a task."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from jaxrl.core.spaces import Box, Combinations, Discrete, MultiDiscrete, PyTree, Space
from jaxrl.errors import InputError

MAX_COMBINATIONS = 1_024  # of an action's parts, for methods that value each one


@dataclasses.dataclass(frozen=True)
class States:
    """How observations map to the rows of a table, where their space does not say.

    Attributes:
        index: From one observation to its row, below `count`.
        action_counts: For each state, how many of the first actions it offers, if not all.
    """

    count: int
    index: Callable[[PyTree], jax.Array]
    action_counts: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Spec:
    """An agent's interface. `obs` and `action` are each a space, or a dict or tuple of spaces.

    Attributes:
        privileged: The entries of `obs` that `critic_only` names by default.
        obeys_mask: Whether an `action_mask` entry of `obs` says which actions are legal.
    """

    obs: PyTree
    action: PyTree
    states: States | None = None
    structure: tuple[tuple[str, str], ...] = ()  # in a state: the settings that it was built with
    privileged: tuple[str, ...] = ()
    obeys_mask: bool = True

    def __post_init__(self) -> None:
        for spaces, kinds in ((self.obs, Space), (self.action, Space | MultiDiscrete)):
            for space in jax.tree.leaves(spaces) or [spaces]:
                if not isinstance(space, kinds):
                    raise InputError(
                        "A Spec holds jaxrl.Box and jaxrl.Discrete, and for actions also "
                        f"jaxrl.MultiDiscrete, not {space!r}."
                    )

    def __hash__(self) -> int:
        return hash(tuple(jax.tree.leaves((self.obs, self.action))))

    def applied(self, action: PyTree) -> PyTree:
        """An agent's actions as the environment receives them."""
        return jax.tree.map(lambda space, x: space.applied(x), self.action, action)

    def combined(self) -> "Spec":
        """With one discrete action for each combination of a `MultiDiscrete` one, if few enough."""
        space = self.action
        is_few = isinstance(space, MultiDiscrete) and math.prod(space.counts) <= MAX_COMBINATIONS
        return dataclasses.replace(self, action=Combinations(space)) if is_few else self

    @property
    def num_actions(self) -> int:
        """How many discrete actions there are."""
        if isinstance(self.action, Box):
            raise InputError(
                "This algorithm needs discrete actions, but the environment's are continuous. "
                "Use ppo, sac, td3, a2c, reinforce or cem, or an environment such as CartPole-v1."
            )
        if not isinstance(self.action, Discrete):
            raise InputError(
                "This algorithm values each action, and these have several parts. Use ppo, a2c, "
                "reinforce, q_actor_critic or cem. A MultiDiscrete with at most "
                f"{MAX_COMBINATIONS:,} combinations works too: give init spec.combined()."
            )
        return self.action.n

    @property
    def bounded_actions(self) -> Box:
        """The space of continuous actions, each between finite bounds."""
        if not isinstance(self.action, Box) or not self.action.bounded.all():
            raise InputError(
                "This algorithm needs continuous actions with finite bounds. Use ppo, which takes "
                "any actions, or dqn for discrete ones; or an environment such as Pendulum-v1."
            )
        return self.action

    def offered_actions(self, states: int) -> np.ndarray:
        """Whether each of a table's `states` offers each action."""
        counts = (self.states and self.states.action_counts) or (self.num_actions,) * states
        return np.arange(self.num_actions) < np.array(counts)[:, None]
