"""Consecutive steps as samples: n-step transitions, and observations with their memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import rules
from jaxrl.algorithms.parts.configs import Config, SequenceConfig
from jaxrl.core.memory import Memory, Seen
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, blank, check_batch, merge_axes
from jaxrl.errors import InputError

HiddenAfter = Callable[[Any, Seen, Any], Any]  # (state, seen, config) -> each network's arrays


def memory_functions(hidden_after: HiddenAfter) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An algorithm's `first_memory` and `remember`."""

    def first_memory(state: Any, config: Config, count: int) -> Memory:
        """For `count` environments at the starts of their episodes, with a `Recurrent` network."""
        if not config.is_recurrent:
            raise InputError("This config has no memory. Its network must be a jaxrl.Recurrent.")
        seen = nothing_seen(state.spec, count)
        hidden = jax.eval_shape(lambda: hidden_after(state, seen, config))
        return seen.memory.replace(hidden=jax.tree.map(jnp.zeros_like, hidden))

    def remember(state: Any, step: Transition, config: Config) -> Memory:
        """The memory that follows a `[batch]` of steps, which hold the one before as `memory`."""
        check_batch(step, state.spec, "batch")
        hidden = hidden_after(state, _memory_of(step).seeing(step.obs), config)
        return Memory(hidden, step.action, jnp.float32(step.reward), step.done)

    return first_memory, remember


def nothing_seen(spec: Spec, count: int) -> Seen:
    """Zeros at the starts of episodes, before any network has given its hidden state a shape."""
    step = blank(spec, count)
    return Memory(None, step.action, step.reward, ~step.done).seeing(step.obs)


def with_memory(
    hidden_after: HiddenAfter, state: Any, rollout: Transition, config: Config
) -> Transition:
    """A `[time, env]` rollout of `state`, with observations as its networks read them."""
    if not config.is_recurrent:
        return rollout
    obs, shape = _memory_of(rollout).seeing(rollout.obs), jnp.shape(rollout.reward)
    hidden = hidden_after(state, merge_axes(obs), config)
    hidden = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), hidden)
    next_obs = _led_to(rollout, hidden)
    return rollout.replace(obs=obs.replace(length=shape[0]), next_obs=next_obs, memory=None)


def replayed(batch: Transition, spec: Spec, config: SequenceConfig) -> Transition:
    """A checked `[batch]` of samples. With memory, they come from `[time, batch]` single steps.

    Networks start from the stored memory, and refresh it over the burn-in (Kapturowski et al.,
    2019). The last `n_step - 1` steps only complete targets.
    """
    if not config.is_recurrent:
        check_batch(batch, spec, "batch")
        return batch
    time, width = check_batch(batch, spec, "time", "batch")
    burn_in, length = config.burn_in, time - config.burn_in - config.n_step + 1
    if length < 1 or batch.steps is not None:
        raise InputError(
            f"With memory, a batch needs at least burn_in + n_step ({burn_in + config.n_step}) "
            "single steps of each sequence. See replay.sample_sequences."
        )

    def seen(start: int, stop: int, past: Seen | None) -> Seen:
        rows = jax.tree.map(lambda x: x[start:stop], _memory_of(batch).seeing(batch.obs))
        return merge_axes(rows).replace(length=stop - start, past=past)

    past = seen(0, burn_in, None) if burn_in else None
    steps = jax.tree.map(lambda x: x[burn_in:], batch.replace(memory=None))
    steps = steps.replace(next_obs=_led_to(steps, None))
    samples, last = merge_axes(n_step_transitions(steps, config.n_step, config.gamma))
    at = last * width + jnp.tile(jnp.arange(width), length)
    next_obs = samples.next_obs.replace(past=seen(burn_in, time, past), at=at)
    return samples.replace(obs=seen(burn_in, burn_in + length, past), next_obs=next_obs)


def n_step_transitions(steps: Transition, n_step: int, gamma: Any) -> tuple[Transition, jax.Array]:
    """One from each of `[time, env]` steps but the last `n_step - 1`, and when each one ends."""
    steps = jax.tree.map(jnp.asarray, steps)
    time, envs = len(steps.reward) - n_step + 1, steps.reward.shape[1]
    windows = jnp.arange(n_step)[:, None] + jnp.arange(time)
    reward, length = rules.n_step_returns(steps.reward[windows], steps.done[windows], gamma)
    end = jnp.arange(time)[:, None] + length - 1
    first = jax.tree.map(lambda x: x[:time], steps)
    last = jax.tree.map(lambda x: x[end, jnp.arange(envs)], steps)
    begun = {name: getattr(first, name) for name in ("obs", "action", "weight", "extras")}
    return last.replace(**begun, reward=reward, steps=length), end


def _led_to(steps: Transition, hidden: Any) -> Seen:
    """`next_obs`, which belongs to the step's own episode even where that ended."""
    goes_on = jnp.zeros(jnp.shape(steps.reward), bool)
    return Memory(hidden, steps.action, jnp.float32(steps.reward), goes_on).seeing(steps.next_obs)


def _memory_of(steps: Transition) -> Memory:
    if not isinstance(steps.memory, Memory):
        raise InputError("A Recurrent network needs each step's memory, as Transition(memory=...).")
    return steps.memory
