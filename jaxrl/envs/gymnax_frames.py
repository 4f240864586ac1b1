"""Pictures from gymnax's own renderers."""

import importlib.util
from typing import Any

import numpy as np
from gymnax.visualize import vis_gym

from jaxrl.envs.video import pixels
from jaxrl.envs.wrappers import FrameStack, StickyActions
from jaxrl.errors import InputError


def draw(layers: list[Any], state: Any, params: Any) -> np.ndarray | None:
    """See `Environment.draw`."""
    env, *wrappers = layers
    for wrapper in wrappers[::-1]:
        is_pair = isinstance(wrapper, FrameStack | StickyActions)
        state = state[0] if is_pair else getattr(state, "env_state", state)  # as gymnax nests them
    if (name := getattr(env, "name", None)) in vis_gym.SUPPORTED_GYM_ENVS:
        if importlib.util.find_spec("pygame") is None:
            raise InputError(f"Drawing {name} needs pygame. Install jaxrl's video extra.")
        return vis_gym.render_gym_frame(name, state, params)
    return pixels(env.render(state, params)[0]) if hasattr(env, "render") else None
