"""A learned model of a finite environment, to sample experience from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.xla.products import kept_on_cpu


class Model(NamedTuple):
    """For each state and action, a few slots that each count one outcome and average its reward."""

    outcome: jax.Array  # [states, actions, slots]: twice the next state, plus 1 if it terminated
    visits: jax.Array  # [states, actions, slots]
    reward: jax.Array  # [states, actions, slots]
    last_tried: jax.Array  # [states, actions]: the step, counted from 1, or 0 for never
    seen: jax.Array  # [states]: its first `num_seen` entries are the states acted in
    num_seen: jax.Array
    clock: jax.Array  # real steps so far
    # With masks. Outcomes differ in theirs, since a state need not always have the same one.
    legal: Any = None  # [states, actions]: whether it has ever been legal there
    next_legal: Any = None  # [states, actions, slots, actions]


class Imagined(NamedTuple):
    """Sampled transitions, between states' indices."""

    state: jax.Array
    action: jax.Array
    reward: jax.Array
    next_state: jax.Array
    terminated: jax.Array
    legal: Any = None
    next_legal: Any = None


def init(states: int, actions: int, slots: int, is_masked: bool = False) -> Model:
    """An empty model, in which every action stays put and earns nothing."""
    shape = (states, actions, slots)
    staying = jnp.broadcast_to(2 * jnp.arange(states)[:, None, None], shape)
    counts = jnp.zeros(shape, jnp.int32)
    model = Model(
        staying, counts, jnp.zeros(shape), counts[..., 0], counts[:, 0, 0], *jnp.zeros(2, jnp.int32)
    )
    flags = {"legal": jnp.zeros(shape[:2], bool), "next_legal": jnp.zeros((*shape, actions), bool)}
    return model._replace(**flags) if is_masked else model


def observe(key: jax.Array, model: Model, real: Imagined, forget: bool) -> Model:
    """Count one real transition, or with `forget` keep it alone.

    When a pair has more outcomes than slots, a new one merges into the rarest slot and takes it
    over with probability 1 / visits. That keeps every outcome's expected count right (Ting, 2018).
    """
    pair, outcome = (real.state, real.action), 2 * real.next_state + real.terminated
    known = (model.outcome[pair] == outcome) & (model.visits[pair] > 0)
    if model.legal is not None:
        known &= (model.next_legal[pair] == real.next_legal).all(-1)
    slot = (*pair, jnp.where(known, -1, model.visits[pair]).argmin())
    visits = 1 if forget else model.visits[slot] + 1
    takes_over = jax.random.uniform(key) * visits < 1
    is_new = model.last_tried[real.state].max() == 0
    if model.legal is not None:
        kept = jnp.where(takes_over, real.next_legal, model.next_legal[slot])
        model = model._replace(
            legal=model.legal.at[real.state].max(real.legal),
            next_legal=model.next_legal.at[slot].set(kept),
        )
    return model._replace(
        outcome=model.outcome.at[slot].set(jnp.where(takes_over, outcome, model.outcome[slot])),
        visits=model.visits.at[slot].set(visits),
        reward=model.reward.at[slot].add((real.reward - model.reward[slot]) / visits),
        last_tried=model.last_tried.at[pair].set(model.clock + 1),
        seen=model.seen.at[model.num_seen].set(real.state, mode="drop"),
        num_seen=model.num_seen + is_new,
        clock=model.clock + 1,
    )


def sample(key: jax.Array, model: Model, count: int, offered: Any = None) -> Imagined:
    """Transitions from random seen states, by actions tried there or else by any `offered`."""
    noise = jax.random.uniform(key, (3, count))
    state_noise, action_noise, slot_noise = kept_on_cpu(noise)  # or each lookup would draw it again
    state = _at(model.seen, state_noise * model.num_seen)
    tried = _at(model.last_tried, state) > 0 if offered is None else _at(offered, state)
    action = _pick(action_noise, tried)
    slot = (state, action, _pick(slot_noise, _at(model.visits, state, action)))
    outcome = _at(model.outcome, *slot)
    found = Imagined(state, action, _at(model.reward, *slot), outcome >> 1, (outcome & 1) == 1)
    if model.legal is None:
        return found
    is_tried = _at(model.visits, *slot)[:, None] > 0
    staying = _at(model.legal, state)
    return found._replace(next_legal=jnp.where(is_tried, _at(model.next_legal, *slot), staying))


def _at(table: Any, *index: jax.Array) -> jax.Array:
    """`table[index]`, without the checks for negative and excessive indices."""
    return jnp.asarray(table).at[tuple(map(jnp.uint32, index))].get(mode="promise_in_bounds")


def _pick(noise: jax.Array, counts: jax.Array) -> jax.Array:
    """For each row, a column in proportion to its count. An empty row gives the first."""
    running = [jnp.int32(counts[:, 0])]
    for column in range(1, counts.shape[1]):  # unrolled, because `cumsum` is slow on short rows
        running.append(running[-1] + counts[:, column])
    point = jnp.minimum(jnp.int32(noise * running[-1]), running[-1] - 1)
    return sum((jnp.int32(total <= point) for total in running[:-1]), jnp.zeros_like(point))
