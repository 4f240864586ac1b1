"""ale-py's vector environment, as a worker process makes it."""

import dataclasses
from typing import Any

import gymnasium
import numpy as np
from ale_py.vector_env import AtariVectorEnv

# Beside ale-py's own defaults: four grey 84x84 frames, each the brighter of two, and few actions.
PROTOCOL = {
    "repeat_action_probability": 0.25,
    "frameskip": 4,
    "max_num_frames_per_episode": 108_000,
    "noop_max": 0,
    "use_fire_reset": False,
}


@dataclasses.dataclass(frozen=True)
class Atari:
    """Makes so many games."""

    game: str
    clips: bool
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, count: int) -> Any:
        fixed: Any = {"reward_clipping": False, "autoreset_mode": "SameStep"}
        env = AtariVectorEnv(self.game, count, **fixed, **dict(self.settings))
        return _Clipped(env) if self.clips else env


class _Clipped(gymnasium.vector.VectorWrapper):
    """ale-py's own clipping would hide the score."""

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        return obs, np.sign(reward), terminated, truncated, {**info, "original_reward": reward}
