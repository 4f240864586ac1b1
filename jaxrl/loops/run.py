"""A whole training run as pure functions."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import presets
from jaxrl.algorithms import registry
from jaxrl.algorithms.parts.configs import Config, EpisodeConfig, ReplayConfig, RolloutConfig
from jaxrl.algorithms.parts.contract import Algorithm, cut_episodes
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.environment import Environment, strong
from jaxrl.core.settings import MAX_COUNT, checked_number
from jaxrl.core.spaces import same_structure
from jaxrl.envs.adapt import Env, make_task
from jaxrl.errors import InputError, TooLargeError
from jaxrl.loops import episodes, replay, rollout
from jaxrl.loops import log as logs
from jaxrl.loops.actor import Actor
from jaxrl.loops.carry import AGENT, ITERATIONS, RESET, START, Carry, Report, Setup, count, stream
from jaxrl.loops.log import Log
from jaxrl.networks.optimizers import OptimizerConfig
from jaxrl.replay.ring import Ring
from jaxrl.xla.control import recorded, shared, times
from jaxrl.xla.deferring import deferred
from jaxrl.xla.platforms import tracing_for

LOOPS = {ReplayConfig: replay.LOOP, RolloutConfig: rollout.LOOP, EpisodeConfig: episodes.LOOP}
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


def make_setup(task: Environment, config: Config, log_episodes: int = 0) -> Setup:
    """A setup with the algorithm and the loop that the config's class chooses."""
    algorithm = registry.find(config)
    loop = next((loop for base, loop in LOOPS.items() if isinstance(config, base)), None)
    if loop is None:
        bases = ", ".join(base.__name__ for base in LOOPS)
        raise InputError(f"A Config chooses its training loop by extending one of: {bases}.")
    horizon = task.time_limit if loop is episodes.LOOP else 0
    if horizon is None:
        raise InputError(
            f"{algorithm.name} learns from whole episodes, and {task.name} has no episode limit. "
            "Give it one as a plain number (in gymnax, max_steps_in_episode), or use an algorithm "
            "that learns within episodes, such as a2c or sarsa."
        )
    log_episodes = checked_number("log_episodes", log_episodes, int, low=0)
    if config.values_each_action:
        task = task.replace(spec=task.spec.combined())
    return Setup(task, config, algorithm, loop, horizon, log_episodes)


def checked_steps(setup: Setup, steps: Any) -> int:
    """`steps`, after every check on a run that needs no compiling."""
    steps = checked_number("steps", steps, int, low=1)
    _check_fit(setup.algorithm, setup.task.spec, *jax.tree.flatten(_shapes(setup.config))[::-1])
    pace, iterations = setup.pace, setup.iterations(steps)
    calls = iterations * pace.updates
    if calls < 1:
        enough = pace.warm_up + math.ceil(1 / pace.updates) * pace.steps
        raise InputError(
            f"steps ({steps}) is too few for learning to start. "
            f"Raise steps to at least {enough}, or lower learning_starts."
        )
    decay = setup.config.decay_steps if isinstance(setup.config, OptimizerConfig) else None
    if isinstance(decay, int) and decay <= pace.warm_up:
        raise InputError(f"decay_steps ({decay}) is over before learning_starts. Raise it.")
    if max(steps + pace.steps, calls * setup.config.updates_per_call) > MAX_COUNT:
        raise TooLargeError(
            f"A run counts at most {MAX_COUNT:,} steps and updates.", "Lower steps.", "Lower steps."
        )
    return steps


@functools.partial(jax.jit, inline=True)
def init(setup: Setup, key: jax.Array, state: Any = None) -> Carry:
    """A run's first carry."""
    algorithm, task, config = setup.algorithm, setup.task, setup.config
    fresh = strong(algorithm.init(stream(key, AGENT), task.spec, config))
    state = fresh if state is None else strong(state)
    if jax.tree.flatten(_shapes(state)) != jax.tree.flatten(_shapes(fresh)):
        raise InputError("state does not fit this run: its spec, network or optimizer differs.")
    state = algorithm.restart(state)
    envs, zero = Actor(setup, state).reset(stream(key, RESET), config.num_envs), jnp.int32(0)
    history = strong(jnp.full((setup.log_episodes, 2), jnp.nan)) if setup.log_episodes else None
    unlogged = jnp.zeros(3 + len(task.logged))
    carry = Carry(state, envs, None, key, zero, zero, zero, zero, unlogged, history)
    return setup.loop.start(stream(key, START), carry, setup)


def begin_log(setup: Setup, carry: Carry, ends: Any) -> tuple[Carry, Log]:
    """An empty log whose points end at the steps `ends`."""
    _, report = _iterate.eval_shape(setup, carry, carry.key)
    return logs.begin(carry, ends, tuple(report.metrics), setup.task.logged)


def advance(setup: Setup, carry: Carry, log: Log, iterations: Any) -> tuple[Carry, Log]:
    """Run and log `iterations`. With a static count this is a `scan`, and differentiable."""
    return times(iterations, _iteration(setup, carry.key), _record, (carry, log))


def advance_to(setup: Setup, carry: Carry, log: Log, start: Any, stop: Any) -> tuple[Carry, Log]:
    """Take a run from step `start` to step `stop`, or less than an iteration past it."""
    log = log.replace(ends=shared(log.ends))
    if setup.pace.varies:
        body = recorded(_iteration(setup, carry.key), _record)
        return jax.lax.while_loop(lambda progress: progress[0].step < stop, body, (carry, log))
    # The runs of a `vmap` are in step here. Knowing that, it neither masks nor scatters.
    iteration, step = shared((carry.iteration, carry.step))
    carry = carry.replace(iteration=iteration, step=step)
    if isinstance(ring := carry.memory, Ring):
        cursor, filled = shared(ring.cursor), ring.filled if ring.stores else shared(ring.filled)
        carry = carry.replace(memory=ring.replace(cursor=cursor, filled=filled))
    return advance(setup, carry, log, setup.iterations(stop) - setup.iterations(start))


def advance_outside(setup: Setup, carry: Carry, log: Log, start: Any, stop: Any) -> Any:
    """`advance_to`, but an environment's error ends it, and that iteration leaves the ring."""

    def goes_on(progress: tuple[Carry, Log]) -> jax.Array:
        return (progress[0].step < stop) & ~setup.task.has_failed(progress[0].envs.state)

    body = recorded(_iteration(setup, carry.key), _record)
    carry, log = jax.lax.while_loop(goes_on, body, (carry, log))
    if isinstance(ring := carry.memory, Ring):  # the next iteration will overwrite those rows
        rows = setup.task.has_failed(carry.envs.state) * (setup.pace.steps // ring.num_envs)
        cursor, filled = (ring.cursor - rows) % ring.rows, jnp.maximum(ring.filled - rows, 0)
        carry = carry.replace(memory=ring.replace(cursor=cursor, filled=filled))
    return carry, log


def with_fresh_episodes(setup: Setup, carry: Carry) -> Carry:
    """A run whose environments were lost, with new ones that continue no stored episode."""
    key, start_key = jax.random.split(stream(carry.key, RESET, carry.step + 1))
    state = cut_episodes(carry.state)
    envs = Actor(setup, state).reset(key, setup.config.num_envs)
    return setup.loop.restart(start_key, carry.replace(state=state, envs=envs), setup)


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


def _iteration(setup: Setup, run_key: jax.Array) -> Any:
    key = stream(run_key, ITERATIONS)

    def body(progress: tuple[Carry, Log], _: Any) -> tuple[tuple[Carry, Log], Any]:
        carry, report = _iterate(setup, progress[0], key)
        return (carry, progress[1]), (carry.step, report)

    return body


def _record(progress: tuple[Carry, Log], outputs: Any, real: Any) -> tuple[Carry, Log]:
    steps, reports = outputs
    carry, totals = count(progress[0], reports, real)
    return carry, logs.add(progress[1], steps, totals, reports, real)


@functools.partial(jax.jit, inline=True)  # so that `begin_log` and `advance` share one trace
def _iterate(setup: Setup, carry: Carry, key: jax.Array) -> tuple[Carry, Report]:
    key = jax.random.fold_in(key, carry.iteration)
    carry, report = setup.loop.iterate(key, carry, setup)
    return carry.replace(iteration=carry.iteration + 1, step=carry.step + report.steps), report


def _summarized(setup: Setup, carry: Carry, iterations: Any) -> tuple[Carry, dict[str, jax.Array]]:
    carry, log = advance(
        setup, *begin_log(setup, carry, np.full(1, MAX_COUNT, np.int32)), iterations
    )
    return carry, {name: column[0] for name, column in logs.means(log).items()}


_deferred_init = jax.jit(functools.partial(deferred, init), inline=True)
_piece = jax.jit(functools.partial(deferred, _summarized))
_static_piece = jax.jit(functools.partial(deferred, _summarized), static_argnums=2)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), tree)


def _check_fit(algorithm: Algorithm, spec: Any, structure: Any, leaves: list[Any]) -> None:
    if any(leaf.shape for leaf in leaves):
        raise InputError("A run takes one number for each setting. Use vmap or sweep= for more.")
    _trace_init(algorithm, spec, structure, tuple(leaves))


@functools.lru_cache(maxsize=256)
def _trace_init(algorithm: Algorithm, spec: Any, structure: Any, leaves: tuple[Any, ...]) -> None:
    """An algorithm's `init` is where it refuses a spec that it cannot work on."""
    config = jax.tree.unflatten(structure, leaves)
    jax.eval_shape(lambda config: algorithm.init(jax.random.key(0), spec, config), config)
