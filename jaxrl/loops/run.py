"""A whole training run as pure functions."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl import presets
from jaxrl.algorithms import registry
from jaxrl.algorithms.registry import Algorithm
from jaxrl.blocks.configs import Config, ReplayConfig
from jaxrl.blocks.settings import MAX_COUNT, checked_number
from jaxrl.envs.task import Env, Task, make_task, strong
from jaxrl.errors import InputError
from jaxrl.loops import log as logs
from jaxrl.loops import replay
from jaxrl.loops.carry import Carry, Loop, Pace, Report, count
from jaxrl.loops.log import Log

LOOPS: dict[type[Config], Loop] = {ReplayConfig: replay.LOOP}
LOG_POINTS = 100

# The independent random streams of a run.
AGENT, RESET, START, ITERATIONS, EVALUATION = range(5)


class Setup(struct.PyTreeNode):
    """What a run trains, on what. Its leaves are the numbers that a sweep can vary."""

    task: Task
    config: Any
    algorithm: Algorithm = struct.field(pytree_node=False)

    @property
    def loop(self) -> Loop:
        """The loop that the config's base class chooses."""
        for base, loop in LOOPS.items():
            if isinstance(self.config, base):
                return loop
        bases = ", ".join(base.__name__ for base in LOOPS)
        raise InputError(f"A Config chooses its training loop by extending one of: {bases}.")

    @property
    def pace(self) -> Pace:
        """The steps and updates in an iteration, and the steps before the first."""
        return self.loop.pace(self.task, self.config)

    def iterations(self, steps: Any) -> Any:
        """How many iterations it takes to reach `steps`."""
        return -((self.pace.warm_up - steps) // self.pace.steps)


class Run:
    """Call it with a key to train from start to end, or use `init` and `advance` for pieces."""

    def __init__(self, setup: Setup, steps: int) -> None:
        self.setup, self.steps = setup, checked_steps(setup, steps)
        self.iterations: int = setup.iterations(self.steps)

    def __call__(self, key: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        """The trained state, and metrics at up to 100 evenly spaced points."""
        pace, points = self.setup.pace, min(LOG_POINTS, self.iterations)
        ends = pace.warm_up + np.arange(1, points + 1) * self.iterations // points * pace.steps
        carry, log = begin_log(self.setup, self.init(key), ends.astype(np.int32))
        carry, log = advance(self.setup, carry, log, self.iterations)
        return carry.state, logs.means(log)

    def init(self, key: jax.Array, state: Any = None) -> Carry:
        """The run up to its first update. `state` replaces the freshly initialized agent."""
        return init(self.setup, key, state)

    def advance(
        self, carry: Carry, iterations: Any, config: Config | None = None, env_params: Any = None
    ) -> tuple[Carry, dict[str, jax.Array]]:
        """Train on, and summarize the piece. `config` and `env_params` may change their numbers."""
        setup = self.setup if config is None else self.setup.replace(config=config)
        if env_params is not None:
            setup = setup.replace(task=setup.task.replace(params=env_params))
        if jax.tree.structure(setup) != jax.tree.structure(self.setup):
            raise InputError(
                "advance can change only numbers, not sizes or choices. "
                "Call make_train again, and pass carry.state to its init."
            )
        if isinstance(iterations, jax.Array):
            return _piece(setup, carry, iterations)
        most = MAX_COUNT // setup.pace.steps
        return _static_piece(setup, carry, checked_number("iterations", iterations, int, 0, most))


def make_train(env: Env, config: Config | str, steps: int | None = None) -> Run:
    """A whole run as a pure function of a key, for your own `jit`, `vmap` or `grad`.

    Args:
        env: An environment's name, or a gymnax `(env, params)` pair.
        config: An algorithm's `Config`, whose numbers may be traced, or its name for the preset.
        steps: Environment steps, over all parallel environments. A preset supplies its own.
    """
    chosen = presets.resolve(config, env, steps)
    return Run(Setup(make_task(env), chosen.config, registry.find(chosen.config)), chosen.steps)


def checked_steps(setup: Setup, steps: Any) -> int:
    """`steps`, after every check on a run that needs no compiling."""
    steps = checked_number("steps", steps, int, low=1)
    _check_fit(setup.algorithm, setup.task.spec, *jax.tree.flatten(_shapes(setup.config))[::-1])
    pace, iterations = setup.pace, setup.iterations(steps)
    if iterations * pace.updates < 1:
        enough = pace.warm_up + math.ceil(1 / pace.updates) * pace.steps
        raise InputError(
            f"steps ({steps}) is too few for learning to start. "
            f"Raise steps to at least {enough}, or lower learning_starts."
        )
    if max(steps + pace.steps, iterations * pace.updates) > MAX_COUNT:
        raise InputError(f"A run counts at most {MAX_COUNT:,} steps and updates. Lower steps.")
    return steps


def stream(key: jax.Array, purpose: int, index: Any = 0) -> jax.Array:
    """The key for one use in a run, which no other use can change."""
    return jax.random.fold_in(jax.random.fold_in(key, purpose), index)


@functools.partial(jax.jit, inline=True)
def init(setup: Setup, key: jax.Array, state: Any = None) -> Carry:
    """A run's first carry."""
    algorithm, task, config = setup.algorithm, setup.task, setup.config
    fresh = strong(algorithm.init(stream(key, AGENT), task.spec, config))
    state = fresh if state is None else strong(state)
    if jax.tree.flatten(_shapes(state)) != jax.tree.flatten(_shapes(fresh)):
        raise InputError("state does not fit this run: its spec, network or optimizer differs.")
    envs, zero = task.reset(stream(key, RESET), config.num_envs), jnp.int32(0)
    carry = Carry(state, envs, None, key, zero, zero, zero, zero, unlogged=jnp.zeros(3))
    return setup.loop.start(stream(key, START), carry, algorithm, task, config)


def begin_log(setup: Setup, carry: Carry, ends: Any) -> tuple[Carry, Log]:
    """An empty log whose points end at the steps `ends`."""
    _, report = _iterate.eval_shape(setup, carry, carry.key)
    return logs.begin(carry, ends, tuple(report.metrics))


def advance(setup: Setup, carry: Carry, log: Log, iterations: Any) -> tuple[Carry, Log]:
    """Run and log `iterations`. With a static count this is a `scan`, and differentiable."""
    key = stream(carry.key, ITERATIONS)

    def body(_: Any, progress: tuple[Carry, Log]) -> tuple[Carry, Log]:
        carry, report = _iterate(setup, progress[0], key)
        return carry, logs.add(progress[1], carry, report)

    return jax.lax.fori_loop(0, iterations, body, (carry, log))


@functools.partial(jax.jit, inline=True)  # so that `begin_log` and `advance` share one trace
def _iterate(setup: Setup, carry: Carry, key: jax.Array) -> tuple[Carry, Report]:
    key = jax.random.fold_in(key, carry.iteration)
    carry, report = setup.loop.iterate(key, carry, setup.algorithm, setup.task, setup.config)
    return count(carry, report).replace(iteration=carry.iteration + 1), report


def _summarized(setup: Setup, carry: Carry, iterations: Any) -> tuple[Carry, dict[str, jax.Array]]:
    carry, log = advance(setup, *begin_log(setup, carry, np.int32([MAX_COUNT])), iterations)
    return carry, {name: column[0] for name, column in logs.means(log).items()}


_piece, _static_piece = jax.jit(_summarized), jax.jit(_summarized, static_argnums=2)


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
