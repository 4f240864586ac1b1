"""The one place where an agent acts and its environments step."""

from typing import Any, NamedTuple

import jax

from jaxrl.core.environment import Envs, Episodes, strong
from jaxrl.core.memory import Memory
from jaxrl.core.spaces import PyTree
from jaxrl.core.transition import Transition
from jaxrl.errors import InputError
from jaxrl.loops.carry import ACTIONS, Carry, Setup, stream
from jaxrl.xla.spreading import spread

Choice = tuple[PyTree, PyTree]  # actions, and the `extras` that came with them


class Actor(NamedTuple):
    """A state's policy in a setup's environments.

    Attributes:
        greedy: In an evaluation, whether actions are greedy. None in training.
        noise_key: Replaces each step's own key for acting, to hold exploration noise.
        episode: Each environment's episode in a batch, for `act_in_episode`.
    """

    setup: Setup
    state: Any
    greedy: Any = None
    noise_key: Any = None
    episode: Any = None

    def reset(self, key: jax.Array, count: int, clock: Any = 0) -> Envs:
        """`count` fresh episodes."""
        return self.setup.task.reset(key, count, clock)._replace(memory=self.first_memory(count))

    def first_memory(self, count: int) -> Memory | None:
        """None, unless the agent is recurrent."""
        algorithm, config = self.setup.algorithm, self.setup.config
        if not config.is_recurrent:
            return None
        if algorithm.first_memory is None or algorithm.remember is None:
            raise InputError(
                f"For memory, {algorithm.name} must declare first_memory and remember."
            )
        return algorithm.first_memory(self.state, config, count)

    def remember(self, step: Transition) -> Memory | None:
        """The memory after a step."""
        remember: Any = self.setup.algorithm.remember
        return (
            None if step.memory is None else strong(remember(self.state, step, self.setup.config))
        )

    def choose(self, key: jax.Array, obs: PyTree, step: Any) -> Choice:
        """The actions at an environment step."""
        algorithm, config = self.setup.algorithm, self.setup.config
        key = key if self.noise_key is None else self.noise_key
        if self.episode is not None and algorithm.act_in_episode is not None:
            return algorithm.act_in_episode(key, self.state, obs, config, self.episode)
        scoring = {} if self.greedy is None else {"greedy": self.greedy}
        return algorithm.act(key, self.state, obs, config, step=step, **scoring)

    def step(
        self, key: jax.Array, envs: Envs, step: Any, chosen: Choice | None = None
    ) -> tuple[Envs, Transition, Episodes]:
        """Choose actions, unless they are `chosen` already, and take them."""
        act_key, env_key = jax.random.split(key)
        action, extras = chosen or self.choose(act_key, seen(envs), step)
        after, transition, episodes = self.setup.task.step(env_key, envs, action)
        transition = transition.replace(extras=extras, memory=envs.memory)
        return spread(after._replace(memory=self.remember(transition))), transition, episodes


def seen(envs: Envs) -> PyTree:
    """What the agent acts on."""
    return envs.obs if envs.memory is None else envs.memory.seeing(envs.obs)


def explorer(carry: Carry, setup: Setup, step: Any) -> Actor:
    """A run's actor at an environment step. Within a `noise_period`, its key stays the same."""
    config, held = setup.config, None
    if config.noise_period is not None:
        held = stream(carry.key, ACTIONS, step // config.num_envs // config.noise_period)
    return Actor(setup, carry.state, noise_key=held)
