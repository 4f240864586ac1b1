"""MuJoCo Playground."""

from typing import Any

from mujoco_playground import dm_control_suite, registry
from mujoco_playground._src import mjx_env

from jaxrl.envs.adapters.games import Played, check_download, played
from jaxrl.envs.adapters.physics import Physics
from jaxrl.errors import InputError


def names() -> list[str]:
    return list(registry.ALL_ENVS)


def make(name: str, download: bool = False, **overrides: Any) -> Played:
    if name not in dm_control_suite.ALL_ENVS and not mjx_env.MENAGERIE_PATH.exists():
        check_download(name, "MuJoCo Menagerie's robots", download)
    return adapt(registry.load(name, config_overrides={"impl": "jax", **overrides}))


def adapt(env: Any) -> Played:
    config = env.unwrapped._config
    if config.get("impl", "jax") != "jax":
        raise InputError("Load a Playground task with config_overrides={'impl': 'jax'}.")
    if "episode_length" not in config:
        raise InputError("A Playground task's config needs an episode_length.")
    return played(Physics(env, config.episode_length, config.get("action_repeat", 1)))
