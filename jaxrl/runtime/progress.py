"""Live feedback between chunks: a bar, or plain lines."""

import contextlib
import dataclasses
import datetime
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import rich.console
import rich.progress

LINE_SECONDS = 5.0  # between plain lines


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a callback receives after each chunk. Steps count over all of this process's runs.

    Attributes:
        recent_return: The latest training return, as a mean over the runs that are advancing.
        experiment: A name that only this experiment has, and keeps when it is resumed.
        config: From a run to its algorithm, environment, seed and settings, as plain values.
        finished: The runs that this chunk completed.
        part: Which task of a suite, or stage of a study, this is.
    """

    steps_done: int
    steps_total: int
    steps_per_second: float
    recent_return: float
    _curves: Callable[[], pd.DataFrame]
    experiment: str = ""
    config: Callable[[int], dict[str, Any]] = lambda run: {}
    finished: tuple[int, ...] = ()
    part: str = ""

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
