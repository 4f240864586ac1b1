"""Live feedback between chunks: a bar, plain lines, or TensorBoard."""

import contextlib
import dataclasses
import datetime
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd
import rich.console
import rich.progress

from jaxrl.errors import InputError

LINE_SECONDS = 5.0  # between plain lines


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a callback receives after each chunk. Steps count over all of this process's runs.

    `recent_return` is the latest training return, as a mean over the runs that are advancing.
    """

    steps_done: int
    steps_total: int
    steps_per_second: float
    recent_return: float
    _curves: Callable[[], pd.DataFrame]

    @functools.cached_property
    def curves(self) -> pd.DataFrame:
        """The rows of `Result.curves` that this chunk completed."""
        return self._curves()

    def __str__(self) -> str:
        left = (self.steps_total - self.steps_done) / max(self.steps_per_second, 1)
        return (
            f"{self.steps_done / self.steps_total:4.0%}  return {self.recent_return:.4g}  "
            f"{self.steps_per_second:,.0f} steps/s  {datetime.timedelta(seconds=round(left))} left"
        )


Callback = Callable[[Progress], None]


@contextlib.contextmanager
def display() -> Iterator[Callback]:
    """A callback that shows progress on standard error: a bar on a terminal, or else lines."""
    if sys.stderr.isatty():
        columns = rich.progress.BarColumn(), rich.progress.TextColumn("{task.description}")
        console = rich.console.Console(stderr=True)
        with rich.progress.Progress(*columns, console=console, refresh_per_second=4) as bar:
            task = bar.add_task("compiling", total=None)
            yield lambda now: bar.update(
                task, completed=now.steps_done, total=now.steps_total, description=str(now)
            )
        return
    last = -math.inf

    def line(now: Progress) -> None:
        nonlocal last
        if time.monotonic() - last >= LINE_SECONDS or now.steps_done == now.steps_total:
            last = time.monotonic()
            print(now, file=sys.stderr, flush=True)

    yield line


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
                    writer().add_scalar(f"{name}/run_{run}", value, step)
        if now.steps_done == now.steps_total:
            writer().close()
            writer.cache_clear()

    # Opened on first use, so that it can lie inside a run folder that must not exist yet.
    @functools.cache
    def writer() -> tensorboardX.SummaryWriter:
        try:
            return tensorboardX.SummaryWriter(str(Path(folder).expanduser()), flush_secs=10)
        except OSError as error:
            raise InputError(f"Cannot log to {folder}: {error.strerror}.") from error

    return write
