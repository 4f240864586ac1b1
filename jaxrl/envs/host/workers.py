"""Simulators in processes of their own, which the GIL cannot hold up.

The processes start afresh. A fork would copy JAX's threads, and `multiprocessing` would run the
user's script again.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import traceback
from typing import Any

from gymnasium.vector.utils import CloudpickleWrapper

from jaxrl.envs.host.simulators import Simulator, simulator
from jaxrl.errors import InputError

CLOSING_SECONDS = 10


class Local:
    """A simulator in this process. `ask` for a method's result, then take its `answer`."""

    simulator: Simulator | None = None

    def ask(self, method: str, *arguments: Any) -> None:
        self._asked = method, arguments

    def answer(self) -> Any:
        method, arguments = self._asked
        if method == "open":
            self.simulator = simulator(*arguments)
            return None
        if method == "close":
            closing, self.simulator = self.simulator, None
            if closing is not None:
                closing.close()
            return None
        return getattr(self.simulator, method)(*arguments)

    def stop(self) -> None:
        self.ask("close")
        self.answer()


class Remote:
    """The same in another process."""

    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as this; this.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # so that Ctrl-C leaves it time for a checkpoint
        )

    def ask(self, method: str, *arguments: Any) -> None:
        try:
            data = pickle.dumps((method, _ByValue(arguments) if method == "open" else arguments))
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"The environment's factory cannot be sent to a worker process: {error}. "
                "Have it make what it needs itself."
            ) from error
        with contextlib.suppress(BrokenPipeError):  # the answer will tell
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def answer(self) -> Any:
        try:
            error, result = pickle.load(self._process.stdout)
        except EOFError:
            status = self._process.wait()
            raise RuntimeError(f"An environment's process died, with status {status}.") from None
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        """The end of its input tells it to close its environments."""
        try:
            self._process.communicate(timeout=CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class _ByValue:
    """Unpickles as its value, which may hold lambdas and a script's own classes."""

    def __init__(self, value: Any) -> None:
        self.data = CloudpickleWrapper(value).__getstate__()

    def __reduce__(self) -> Any:
        return pickle.loads, (self.data,)


def serve() -> None:
    """A worker's whole life."""
    answers, local = os.fdopen(os.dup(1), "wb"), Local()
    os.dup2(2, 1)  # what environments print must not mix with the answers
    with contextlib.suppress(BrokenPipeError), open(0, "rb") as requests:
        while requests.peek(1):
            try:
                method, arguments = pickle.load(requests)
                local.ask(method, *arguments)
                answers.write(pickle.dumps((None, local.answer())))
            except Exception as error:
                answers.write(_pickled(error))
            answers.flush()
    local.stop()


def _pickled(error: Exception) -> bytes:
    told = "".join(traceback.format_exception(error))
    error.add_note(f"In the environment's process:\n{told}")
    try:
        pickle.loads(data := pickle.dumps((_ByValue(error), None)))
    except Exception:  # it holds something that cannot travel
        return pickle.dumps((RuntimeError(told), None))
    return data
