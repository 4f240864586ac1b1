"""One episode of a policy as an animated GIF."""

import os
from pathlib import Path
from typing import Any

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from jaxrl.core.environment import Environment
from jaxrl.core.waiting import waiting
from jaxrl.errors import InputError

MAX_FRAMES = 500
FRAME_MILLISECONDS = 50
SIDE = 320  # pixels


def save_gif(path: str | Path, actor: Any, step: int, key: jax.Array) -> None:
    """Play and draw one episode of an `Actor`, up to `MAX_FRAMES` steps."""
    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # else pygame seeks devices every frame
        os.environ.setdefault(driver, "dummy")
    task = actor.setup.task.for_drawing()
    actor = actor._replace(setup=actor.setup.replace(task=task))
    play = jax.jit(lambda key, envs: actor.step(key, envs, step))
    reset_key, *step_keys = jax.random.split(key, MAX_FRAMES + 1)
    with task.session(), waiting("Drawing"):
        envs, frames = jax.jit(lambda key: actor.reset(key, task.lanes or 1))(reset_key), []
        for step_key in step_keys:
            state, obs = jax.tree.map(lambda x: x[0], (envs.state, envs.obs))
            if task.error() is not None:
                break
            drawn = task.draw(state)
            image = Image.fromarray(_from_observation(task, obs) if drawn is None else drawn)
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


def pixels(figure: Any) -> np.ndarray:
    """A figure from pyplot as RGB bytes. It is closed."""
    plt.close(figure)
    canvas = FigureCanvasAgg(figure)  # whatever the user's back end is
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def _from_observation(task: Environment, obs: Any) -> np.ndarray:
    if getattr(obs, "ndim", 0) < 2:
        raise InputError(
            f"{task.name} cannot be drawn: it has neither render nor image observations."
        )
    image = np.atleast_3d(obs[-1] if task.spec.obs.channels_first else obs)
    if task.spec.obs.scale == 255:
        return image if image.shape[-1] == 3 else image[..., [-1, -1, -1]]
    colours = matplotlib.colormaps["tab10"](np.arange(image.shape[-1]) % 10)[:, :3]
    return np.uint8(255 * np.clip(image @ colours, 0, 1))  # type: ignore[return-value]
