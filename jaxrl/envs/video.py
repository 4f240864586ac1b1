"""One episode of a policy as an animated GIF."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
from gymnax.visualize import vis_gym
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from jaxrl.core.environment import Environment, Envs
from jaxrl.envs.task import Task
from jaxrl.envs.wrappers import FrameStack, StickyActions
from jaxrl.errors import InputError

MAX_FRAMES = 500
FRAME_MILLISECONDS = 50
SIDE = 320  # pixels


def save_gif(path: str | Path, actor: Any, step: int, key: jax.Array) -> None:
    """Play and draw one episode of an `Actor`, up to `MAX_FRAMES` steps."""
    task, play = actor.setup.task, jax.jit(lambda key, envs: actor.step(key, envs, step))
    reset_key, *step_keys = jax.random.split(key, MAX_FRAMES + 1)
    envs, frames = actor.reset(reset_key, 1), []
    for step_key in step_keys:
        image = Image.fromarray(_draw(task, jax.tree.map(lambda x: x[0], envs)))
        height = SIDE * image.height // image.width
        frames.append(image.resize((SIDE, height), Image.Resampling.BOX))
        envs, _, episodes = play(step_key, envs)
        if episodes.ended[0]:
            break
    try:
        options: Any = {"append_images": frames[1:], "duration": FRAME_MILLISECONDS, "loop": 0}
        frames[0].save(Path(path).expanduser(), "GIF", save_all=True, **options)
    except OSError as error:
        raise InputError(f"Cannot save the GIF as {path}: {error.strerror}.") from error


def _draw(task: Environment, one: Envs) -> np.ndarray:
    """RGB bytes from the environment's own renderer, or else from its image observation."""
    *wrappers, env = task.layers[::-1]
    state = one.state
    for wrapper in wrappers:
        is_pair = isinstance(wrapper, FrameStack | StickyActions)
        state = state[0] if is_pair else getattr(state, "env_state", state)  # as gymnax nests them
    if (
        isinstance(task, Task)
        and (name := getattr(env, "name", None)) in vis_gym.SUPPORTED_GYM_ENVS
    ):
        if importlib.util.find_spec("pygame") is None:
            raise InputError(f"Drawing {task.name} needs pygame. Install jaxrl's video extra.")
        for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # else it seeks devices every frame
            os.environ.setdefault(driver, "dummy")
        return vis_gym.render_gym_frame(name, state, task.params)
    if hasattr(env, "render"):
        figure, _ = env.render(state, task.params)
        plt.close(figure)
        canvas = FigureCanvasAgg(figure)  # whatever the user's back end is
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())[..., :3]
    if getattr(one.obs, "ndim", 0) not in (2, 3):
        raise InputError(
            f"{task.name} cannot be drawn: it has neither render nor image observations."
        )
    image = np.atleast_3d(one.obs)
    if task.spec.obs.scale == 255:
        return image if image.shape[-1] == 3 else image[..., [-1, -1, -1]]
    colours = matplotlib.colormaps["tab10"](np.arange(image.shape[-1]) % 10)[:, :3]
    return np.uint8(255 * np.clip(image @ colours, 0, 1))  # type: ignore[return-value]
