"""A word on standard error while something takes long."""

import contextlib
import contextvars
import itertools
import sys
import threading
from collections.abc import Iterator

PERIOD = 10  # seconds

_is_shown = contextvars.ContextVar("is_shown", default=True)


@contextlib.contextmanager
def shown(wanted: bool) -> Iterator[None]:
    """Within this, `waiting` is silent unless it is `wanted`."""
    token = _is_shown.set(wanted and _is_shown.get())
    try:
        yield
    finally:
        _is_shown.reset(token)


@contextlib.contextmanager
def waiting(work: str) -> Iterator[None]:
    """Say every few seconds that the `work` goes on."""
    done = threading.Event()

    def tell() -> None:
        for seconds in itertools.count(PERIOD, PERIOD):
            if done.wait(PERIOD):
                return
            print(f"{work}: {seconds} s so far", file=sys.stderr, flush=True)

    if _is_shown.get():
        threading.Thread(target=tell, daemon=True).start()
    try:
        with shown(False):  # the outermost speaks for all
            yield
    finally:
        done.set()
