"""`make_train`: a whole training run as one pure function, or in pieces."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import presets
from jaxrl.algorithms.parts.configs import Config
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import MAX_COUNT, checked_number
from jaxrl.core.spaces import same_structure
from jaxrl.envs.adapt import Env, make_task
from jaxrl.errors import InputError
from jaxrl.loops import log as logs
from jaxrl.loops.carry import Carry, Setup
from jaxrl.loops.run import advance, advance_to, begin_log, init
from jaxrl.loops.setups import checked_steps, make_setup
from jaxrl.xla.deferring import deferred
from jaxrl.xla.platforms import tracing_for

LOG_POINTS = 100


class Run:
    """Call it with a key to train from start to end, or use `init` and `advance` for pieces.

    Attributes:
        iterations: How many it takes after `init` to reach `steps`; or the fewest, for episodes.
    """

    def __init__(self, setup: Setup, steps: int) -> None:
        self.setup, self.steps = setup, checked_steps(setup, steps)
        self.iterations: int = setup.iterations(self.steps)

    @explains_misuse
    def __call__(self, key: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        """The trained state, and metrics at up to 100 evenly spaced points."""
        # Callbacks cannot lie in a choice between platforms that is under `vmap`.
        is_outside = self.setup.task.is_outside
        with tracing_for(jax.default_backend()) if is_outside else contextlib.nullcontext():
            return deferred(functools.partial(_whole, self.steps), self.setup, key)

    @explains_misuse
    def init(self, key: jax.Array, state: Any = None) -> Carry:
        """The run up to its first update. `state` replaces the freshly initialized agent.

        Exploration and `decay_steps` start again, so its clocks return to zero.
        """
        return _deferred_init(self.setup, key, state)

    def advance(
        self, carry: Carry, iterations: Any, config: Config | None = None, env_params: Any = None
    ) -> tuple[Carry, dict[str, jax.Array]]:
        """Train on, and summarize the piece. `config` and `env_params` may change their numbers."""
        if not isinstance(carry, Carry):
            raise InputError("advance takes the carry that run.init(key, state) returns.")
        setup = self.setup if config is None else self.setup.replace(config=config)
        if env_params is not None:
            if not same_structure(env_params, setup.task.params):
                raise InputError("env_params must be the environment's own parameters, changed.")
            setup = setup.replace(task=setup.task.with_params(env_params))
        outgrown = 0 < setup.horizon < (setup.task.time_limit or 0)
        pairs = (setup.config, self.setup.config), (setup.task.params, self.setup.task.params)
        if outgrown or not all(same_structure(*pair) for pair in pairs):
            raise InputError(
                "advance can change only numbers, not sizes or choices. "
                "Call make_train again, and pass carry.state to its init."
            )
        if isinstance(iterations, jax.Array):
            return _piece(setup, carry, iterations)
        most = MAX_COUNT // setup.pace.steps
        return _static_piece(setup, carry, checked_number("iterations", iterations, int, 0, most))


def make_train(
    env: Env,
    config: Config | presets.Preset | str,
    steps: int | None = None,
    log_episodes: int = 0,
    log_info: Sequence[str] = (),
) -> Run:
    """A whole run as a pure function of a key, for your own `jit`, `vmap` or `grad`.

    Args:
        env: An environment's name, a gymnax `(env, params)` pair, or another suite's object.
        config: An algorithm's `Config`, whose numbers may be traced, or its name for the preset.
        steps: Environment steps, over all parallel environments. A preset supplies its own.
        log_episodes: Adds `episode_returns` and `episode_lengths` of so many first episodes to the
            metrics, with NaN for any that the run did not reach.
        log_info: Shell patterns for entries of the environment's `info`. The metrics gain their
            means at the last steps of episodes.
    """
    chosen = presets.resolve(config, env, steps)
    task = make_task(env).logging((log_info,) if isinstance(log_info, str) else tuple(log_info))
    return Run(make_setup(task, chosen.config, log_episodes), chosen.steps)


def _whole(steps: int, setup: Setup, key: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
    pace = setup.pace
    units, size = (steps, 1) if pace.varies else (setup.iterations(steps), pace.steps)
    points = min(LOG_POINTS, units)
    ends = pace.warm_up + np.arange(1, points + 1) * units // points * size
    carry, log = begin_log(setup, init(setup, key), ends.astype(np.int32))
    carry, log = advance_to(setup, carry, log, pace.warm_up, steps)
    setup.task.end(carry.envs.state)
    metrics = logs.means(log)
    if pace.varies:  # a long iteration leaves the points that it jumps empty: repeat it there
        filled = jax.lax.cummax(jnp.where(metrics["step"] > 0, np.arange(points), 0))
        metrics = {name: column[filled] for name, column in metrics.items()}
    if carry.history is not None:
        metrics["episode_returns"], metrics["episode_lengths"] = carry.history.T
    return carry.state, metrics


def _summarized(setup: Setup, carry: Carry, iterations: Any) -> tuple[Carry, dict[str, jax.Array]]:
    carry, log = advance(
        setup, *begin_log(setup, carry, np.full(1, MAX_COUNT, np.int32)), iterations
    )
    return carry, {name: column[0] for name, column in logs.means(log).items()}


_deferred_init = jax.jit(functools.partial(deferred, init), inline=True)
_piece = jax.jit(functools.partial(deferred, _summarized))
_static_piece = jax.jit(functools.partial(deferred, _summarized), static_argnums=2)
