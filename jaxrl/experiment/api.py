"""Resuming and opening a folder of any kind: one experiment's, a suite's or a study's."""

from pathlib import Path
from typing import Any

from jaxrl.errors import unknown
from jaxrl.experiment import single, suites, tuning
from jaxrl.runtime.plan import RESUMABLE_OPTIONS
from jaxrl.runtime.progress import Callback
from jaxrl.storage import folder


def resume(
    path: str | Path,
    steps: int | None = None,
    *,
    env: Any = None,
    config: Any = None,
    sweep: Any = None,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Any:
    """Finish the experiment, suite or study in a folder, or extend either of the first to `steps`.

    On CPU, with the same versions, the result has the same bits as one that was never stopped. Pass
    `env`, `config` or `sweep` again where they held Python objects, since a folder holds no code. A
    study's space counts as its `sweep`.
    An extension replaces the result only once it ends. Until then, the old `steps` call it off.
    `options` may change `memory_gib`, `checkpoint_seconds`, `join_kernels` and `devices_per_run`.
    """
    for name in options.keys() - set(RESUMABLE_OPTIONS):
        raise unknown("option of resume", name, RESUMABLE_OPTIONS)
    given = {"env": env, "config": config, "sweep": sweep, "progress": progress}
    return _kind(path).resume(folder.locate(path), steps, **given, callback=callback, **options)


def load(path: str | Path, *, env: Any = None, config: Any = None, sweep: Any = None) -> Any:
    """Open a folder as a `Result`, `Suite` or `Tuning`. The first two may be unfinished.

    Tables and plots need nothing more. For states and policies, see `resume` on the arguments.
    """
    return _kind(path).load(folder.locate(path), env=env, config=config, sweep=sweep)


def _kind(path: str | Path) -> Any:
    found = (x for x in (suites, tuning) if (folder.locate(path) / x.INDEX).exists())
    return next(found, single)
