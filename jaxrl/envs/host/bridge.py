"""The environment contract for simulators, through a callback inside the ordinary loops."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.experimental import io_callback

from jaxrl.core.environment import Environment, Step
from jaxrl.core.spaces import PyTree
from jaxrl.envs.host.sessions import Session
from jaxrl.envs.host.simulators import COLUMNS, Maker, Outcome, flat_info, simulator
from jaxrl.errors import InputError

FAILED = 0  # in place of a handle
PROBED_STEPS = 10_000  # to find the entries that `info` has at an episode's end


@dataclasses.dataclass(frozen=True)
class Source:
    """A task outside JAX.

    Attributes:
        layers: What tells it from another, in a run folder.
        lanes: The size of its batches, if that is fixed.
        drawn: Makes it so that it renders, if `maker` does not.
    """

    name: str
    maker: Maker
    layers: tuple[Any, ...] = dataclasses.field(compare=False)
    time_limit: int | None = None
    lanes: int | None = None
    drawn: Maker | None = None


class Hosted(Environment):
    """Its state is only the handle of a batch, in each row."""

    source: Source = struct.field(pytree_node=False)
    is_outside = True

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def time_limit(self) -> int | None:
        return self.source.time_limit

    @property
    def layers(self) -> list[Any]:
        return [*self.source.layers]

    @property
    def lanes(self) -> int | None:
        return self.source.lanes

    @property
    def is_single(self) -> bool:
        return self.source.maker.is_lent

    def begin(self, key: jax.Array, count: int, clock: Any) -> tuple[PyTree, PyTree]:
        if self.lanes not in (None, count):
            raise InputError(
                f"{self.name} steps {self.lanes} at a time, so num_envs must be {self.lanes}, not "
                f"{count}. Or give a function that makes one environment."
            )
        seeds = jax.random.randint(key, (1 if self.shared_luck else count,), 0, 2**30)
        opened = functools.partial(_session(self.source).open, logged=self.logged)
        step = self._called(opened, count, jnp.broadcast_to(seeds, count))
        return step.obs, step.state

    def advance(self, key: jax.Array, state: PyTree, action: PyTree) -> Step:
        session = _session(self.source)

        def step(rows: np.ndarray) -> tuple[int, Outcome]:
            return int(rows[0, 0]), session.step(int(rows[0, 0]), rows[:, 1:])

        # One array, since each argument of a callback costs as much as a step of a small task.
        columns = [jnp.float32(x).reshape(len(state), -1) for x in jax.tree.leaves((state, action))]
        return self._called(step, len(state), jnp.concatenate(columns, 1))

    def end(self, state: PyTree) -> None:
        session = _session(self.source)
        close = session.guarded(lambda handle: session.close(int(handle)), lambda: None)
        io_callback(close, None, state[0])

    def has_failed(self, state: PyTree) -> jax.Array:
        return state[0] == FAILED

    def session(self, runs: int = 1, cores: int = 1) -> contextlib.AbstractContextManager[None]:
        return _session(self.source).kept(runs, cores)

    def error(self) -> BaseException | None:
        return _session(self.source).error

    def for_drawing(self) -> "Hosted":
        maker = self.source.drawn or self.source.maker
        return self.replace(source=dataclasses.replace(self.source, maker=maker))

    def draw(self, state: PyTree) -> np.ndarray | None:
        env = _session(self.source).first_env(int(state))
        if env.render_mode != "rgb_array":
            return None
        frames = env.render()
        return frames[0] if isinstance(frames, tuple | list) else frames

    def info_names(self) -> list[str]:
        with contextlib.closing(simulator(self.source.maker, self.lanes or 1)) as probe:
            probe.reset(np.arange(probe.count))
            rng, (parts, _) = np.random.default_rng(0), jax.tree.flatten(self.spec.action)
            draws = [x.applied(x.sample(jax.random.key(0), 256)).reshape(256, -1) for x in parts]
            actions = np.concatenate(draws, 1, dtype=np.float32)
            for _ in range(PROBED_STEPS):
                if probe.step(rng.choice(actions, probe.count)).numbers[:, 1:3].any():
                    break
        return [
            name
            for name, x in flat_info(probe.info).items()
            if np.size(x) == probe.count and np.asarray(x).dtype.kind in "biuf"
            if not name.rpartition("/")[2].startswith("_")
        ]

    def _called(self, work: Callable[..., Any], count: int, argument: jax.Array) -> Step:
        spaces, structure = jax.tree.flatten(self.spec.obs)
        names = *COLUMNS, *self.logged
        kinds = [jax.ShapeDtypeStruct((count, len(names) + 1), np.float32)]
        kinds += [jax.ShapeDtypeStruct((count, 2, *x.shape), x.dtype) for x in spaces]

        def results(argument: Any) -> list[np.ndarray]:
            handle, (numbers, obs) = work(np.asarray(argument))
            arrays = np.concatenate([numbers, np.full((count, 1), handle, np.float32)], 1), *obs
            return [np.asarray(x, kind.dtype) for x, kind in zip(arrays, kinds, strict=True)]

        def nothing() -> list[np.ndarray]:
            """Episodes that end at once, so that the loop soon does."""
            arrays = [np.zeros(kind.shape, kind.dtype) for kind in kinds]
            arrays[0][:, COLUMNS.index("truncated")] = 1
            return arrays

        callback = _session(self.source).guarded(results, nothing)
        numbers, *obs = io_callback(callback, kinds, argument)
        info = dict(zip(names, numbers.T[:-1], strict=True))
        first, final = (jax.tree.unflatten(structure, [x[:, i] for x in obs]) for i in (0, 1))
        flags = info["terminated"] > 0, info["truncated"] > 0
        return Step(first, numbers[:, -1], info["reward"], *flags, final, info)


@functools.cache  # compiled programs keep theirs, so equal sources must share one
def _session(source: Source) -> Session:
    return Session(source.maker, can_split=source.lanes is None and not source.maker.takes_count)
