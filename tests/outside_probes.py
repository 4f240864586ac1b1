"""Gymnasium environments whose right answers are known. Worker processes import no JAX for them."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class BrokenError(Exception):
    pass


class Corridor(gymnasium.Env):
    """Cells 0, 1 and 2. Action 1 quits for 1.5, and action 0 earns 1 and moves on, or stays in 2.

    Cell 2 is seen only as a time limit's last observation, unless an episode starts there.
    """

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.time = int(self.np_random.choice([0, 2])), 0
        return self.cell, {}

    def step(self, action):
        reward = 1.5 if action else (1.0, 1.0, 2.0)[self.cell]
        self.cell, self.time = min(self.cell + 1, 2), self.time + 1
        return self.cell, reward, bool(action), self.time == 2, {"took": {"steps": self.time}}


class Counter(gymnasium.Env):
    """Shows its episode's steps, leaves a file while it is open, and breaks at step `breaks_at`."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, folder):
        self.folder, self.steps = Path(folder), 0
        self.file = self.folder / f"open {os.getpid()} {id(self)}"
        self.file.touch()
        (self.folder / f"process {os.getpid()}").touch()

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        if (self.folder / f"breaks at {self.steps}").exists():
            raise BrokenError("the arm fell off")
        if (self.folder / f"dies at {self.steps}").exists():
            os._exit(7)
        return np.float32([self.time]), 1.0, False, self.time == 7, {}

    def close(self):
        self.file.unlink()


class Camera(gymnasium.Env):
    """Frames lead with their channels, and actions have parts."""

    observation_space = spaces.Dict(frames=spaces.Box(0, 255, (4, 40, 36), np.uint8))
    action_space = spaces.Dict(
        b=spaces.MultiDiscrete([2, 3], start=[5, 0]), a=spaces.Tuple([spaces.Box(1, 2, (2,))])
    )

    def reset(self, seed=None, options=None):
        return {"frames": np.zeros((4, 40, 36), np.uint8)}, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.reset()[0], 0.0, True, False, {}
