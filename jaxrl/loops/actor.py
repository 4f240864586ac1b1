"""The one place where an agent acts and its environments step."""

from typing import Any, NamedTuple

import jax

from jaxrl.core.environment import Envs, Episodes
from jaxrl.core.spaces import PyTree
from jaxrl.core.transition import Transition
from jaxrl.loops.carry import Setup

Choice = tuple[jax.Array, PyTree]  # actions, and the `extras` that came with them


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
        action, extras = chosen or self.choose(act_key, envs.obs, step)
        envs, transition, episodes = self.setup.task.step(env_key, envs, action)
        return envs, transition.replace(extras=extras), episodes
