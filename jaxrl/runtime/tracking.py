"""Callbacks that send curves to TensorBoard, or to Weights & Biases."""

import functools
import math
import uuid
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError
from jaxrl.runtime.progress import Callback, Progress


def tensorboard(folder: str | Path) -> Callback:
    """A callback that writes each run's curves for TensorBoard, under tags like `loss/run_3`."""
    try:
        import tensorboardX
    except ImportError:
        raise InputError(
            'Logging for TensorBoard needs an extra: pip install ".[tensorboard]"'
        ) from None

    def write(now: Progress) -> None:
        for row in now.curves.to_dict("records"):
            run, step = row.pop("run"), row.pop("step")
            for name, value in row.items():
                if math.isfinite(value):
                    writer().add_scalar(f"{now.part}/{name}/run_{run}".lstrip("/"), value, step)
        if now.steps_done == now.steps_total:
            writer().close()
            writer.cache_clear()

    # Opened on first use, so that it can lie inside a run folder that must not exist yet.
    @functools.cache
    def writer() -> tensorboardX.SummaryWriter:
        try:
            own = f".{uuid.uuid4().hex}"  # or files opened in one second would have one name
            return tensorboardX.SummaryWriter(
                str(Path(folder).expanduser()), flush_secs=10, filename_suffix=own
            )
        except OSError as error:
            raise InputError(f"Cannot log to {folder}: {error.strerror}.") from error

    return write


def wandb(project: str | None = None, **options: Any) -> Callback:
    """A callback that makes each run a run of Weights & Biases, with its config.

    An experiment's runs form a group. `options`, such as `mode="offline"`, go to `wandb.init`.
    """
    try:
        import wandb as service
    except ImportError:
        raise InputError('Weights & Biases needs an extra: pip install ".[wandb]"') from None
    running: dict[str, Any] = {}

    def opened(now: Progress, run: int) -> Any:
        config = now.config(run)
        own: Any = {
            "id": f"{now.experiment}-{run}",  # so that a resume continues it
            "resume": "allow",
            "group": f"{config['algorithm']} {config['env']} {now.experiment[:6]}",
            "name": f"{now.part} run {run}".strip(),
            "settings": {"console": "off", "silent": True, "x_disable_stats": True},
        }
        config |= options.get("config", {})
        try:
            return service.init(
                project=project, reinit="create_new", **own | options | {"config": config}
            )
        except service.Error as error:
            raise InputError(f"Cannot log to Weights & Biases: {error}") from error

    def write(now: Progress) -> None:
        for row in now.curves.to_dict("records"):
            run, step = row.pop("run"), row.pop("step")
            if (name := f"{now.experiment}-{run}") not in running:
                running[name] = opened(now, run)
            running[name].log(
                {key: x for key, x in row.items() if math.isfinite(x)}, step, commit=True
            )
        for name in running.keys() & {f"{now.experiment}-{run}" for run in now.finished}:
            running.pop(name).finish()

    return write
