"""Atari, under the protocol of Machado et al. (2018), on ale-py's vector environment."""

from typing import Any

from ale_py import roms

from jaxrl.core.settings import checked_flag
from jaxrl.envs.adapters.gymnasium import hosted
from jaxrl.envs.host.atari import PROTOCOL, Atari
from jaxrl.envs.host.bridge import Hosted
from jaxrl.envs.host.simulators import Maker
from jaxrl.errors import InputError

FIXED = {"episodic_life", "life_loss_info", "autoreset_mode", "batch_size", "num_envs"}


def names() -> list[str]:
    return [*_games()]


def make(name: str, reward_clipping: bool = True, **arguments: Any) -> Hosted:
    for fixed in arguments.keys() & FIXED:
        raise InputError(f"{fixed} cannot be set: episodes are whole games, stepped together.")
    settings, clips = PROTOCOL | arguments, checked_flag("reward_clipping", reward_clipping)
    limit = -(-settings["max_num_frames_per_episode"] // settings["frameskip"])
    maker = Maker(Atari(_games()[name], clips, tuple(settings.items())), takes_count=True)
    return hosted(maker, f"ale/{name}", [settings, clips], is_stacked=True, time_limit=limit)


def _games() -> dict[str, str]:
    return {rom.title().replace("_", ""): rom for rom in roms.get_all_rom_ids()}
