"""Brax."""

from typing import Any

from brax import envs
from brax.envs.wrappers import training

from jaxrl.envs.adapters.games import Played, played
from jaxrl.envs.adapters.physics import Physics
from jaxrl.errors import InputError

EPISODE_LENGTH = 1_000  # it has none of its own


class _Brax(Physics):
    def render(self, state: Any) -> Any:
        return self.env.render(state.pipeline_state)


def names() -> list[str]:
    return list(envs._envs)


def make(
    name: str, episode_length: int = EPISODE_LENGTH, action_repeat: int = 1, **arguments: Any
) -> Played:
    task = played(_Brax(envs.get_environment(name, **arguments), episode_length, action_repeat))
    try:
        task.info_names()  # traces a step, which its programs then reuse
    except TypeError as error:  # as swimmer's does in Brax 0.14
        raise InputError(f"Brax's own {name} fails under this version of JAX: {error}.") from error
    return task


def adapt(env: Any) -> Played:
    """Bare, or from `envs.create`, whose wrappers come off."""
    length, repeat = EPISODE_LENGTH, 1
    while type(env) in (training.AutoResetWrapper, training.VmapWrapper, training.EpisodeWrapper):
        if isinstance(env, training.EpisodeWrapper):
            length, repeat = env.episode_length, env.action_repeat
        env = env.env
    return played(_Brax(env, length, repeat))
