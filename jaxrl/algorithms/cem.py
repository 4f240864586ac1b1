"""The cross-entropy method, with extra noise against collapse (Szita and Lőrincz, 2006).

Sample candidates from a diagonal Gaussian, score them, and refit it to the best. `start`, `ask` and
`tell` search over any pytree. `init`, `act` and `update` apply them to a policy's weights.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from jaxrl.algorithms.parts.configs import EpisodeConfig
from jaxrl.algorithms.parts.contract import Algorithm, TrainState
from jaxrl.algorithms.parts.inputs import actor_inputs, actor_torso, bind, encoded, example
from jaxrl.core import masks
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import is_traced, setting
from jaxrl.core.spaces import Box, PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_episodes, merge_axes, without_blank_obs
from jaxrl.errors import InputError
from jaxrl.networks.heads import Head
from jaxrl.networks.torsos import columns
from jaxrl.networks.variables import apply, observed, others_of, weights_of
from jaxrl.rules import returns, schedules


class Config(EpisodeConfig):
    """CEM's settings."""

    gamma: float = setting(1.0, doc="The discount in a candidate's score.", low=0, high=1)
    population: int = setting(64, doc="Candidates in each generation.", low=2, static=True)
    elite_fraction: float = setting(0.2, doc="The share that is refitted to.", low=0, high=1)
    episodes_per_candidate: int = setting(1, doc="Episodes that score each.", low=1, static=True)
    shared_luck: bool = setting(
        False, doc="Give parallel environments the same random numbers, for fairer comparisons."
    )
    initial_std: float = setting(1.0, doc="The first spread of every parameter.", low=0)
    extra_std: float = setting(0.3, doc="Noise whose variance is added to each refit.", low=0)
    extra_generations: int = setting(50, doc="Generations over which that variance fades.", low=0)

    def hidden_from_actor(self, spec: Spec) -> tuple[str, ...]:
        return spec.privileged

    @property
    def batch_episodes(self) -> int:
        return self.population * self.episodes_per_candidate


class Search(NamedTuple):
    """A diagonal Gaussian over a pytree. `mean` is the answer so far."""

    mean: PyTree
    std: PyTree
    generation: jax.Array


class State(TrainState):
    """`candidates` are the weights that the next episodes will score."""

    search: Search
    candidates: PyTree
    spec: Spec = struct.field(pytree_node=False)
    variables: PyTree = None  # the network's others, which all candidates share

    def restart(self) -> "State":
        """A narrowed search needs its extra variance again."""
        return self.replace(search=self.search._replace(generation=jnp.int32(0)))


class Metrics(NamedTuple):
    """The generation's scores, and the mean spread after refitting."""

    mean_score: jax.Array
    best_score: jax.Array
    std: jax.Array


def start(mean: PyTree, config: Config) -> Search:
    """A search around `mean`."""
    mean = jax.tree.map(jnp.float32, mean)
    return Search(mean, optax.tree.full_like(mean, config.initial_std), jnp.int32(0))


@explains_misuse
def ask(key: jax.Array, search: Search, config: Config) -> PyTree:
    """A generation of candidates, along a new leading axis."""

    def draw(key: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        return mean + std * jax.random.normal(key, (config.population, *mean.shape))

    return jax.tree.map(draw, optax.tree.split_key_like(key, search.mean), search.mean, search.std)


@explains_misuse
def tell(search: Search, candidates: PyTree, scores: jax.Array, config: Config) -> Search:
    """Refit to the candidates with the highest scores. NaN ranks last."""
    count = len(jax.tree.leaves(candidates)[0])
    if jnp.shape(scores) != (count,):
        raise InputError(f"scores must have shape [{count}], not {list(jnp.shape(scores))}.")
    elites = jnp.maximum(1, jnp.round(config.elite_fraction * count))
    ranking = jnp.argsort(-jnp.float32(scores))
    weights = jnp.zeros(count).at[ranking].set((jnp.arange(count) < elites) / elites)
    extra = schedules.linear(config.extra_std**2, 0.0, config.extra_generations, search.generation)

    def average(x: jax.Array) -> jax.Array:
        return jnp.tensordot(weights, x, 1, precision="highest")

    mean = jax.tree.map(average, candidates)
    std = jax.tree.map(lambda x, mean: jnp.sqrt(average((x - mean) ** 2) + extra), candidates, mean)
    return Search(mean, std, search.generation + 1)


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A search around zero weights, and its first generation."""
    spec = bind(spec, config, Config)
    fresh = _policy(spec, config).init(key, example(spec, config))
    search = start(optax.tree.zeros_like(weights_of(fresh)), config)
    return State(search, ask(key, search, config), spec, others_of(fresh) or None)


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = 0, greedy: Any = False
) -> tuple[jax.Array, None]:
    """The actions of the mean weights. The policy is deterministic."""
    return _actions(state.search.mean, state, obs, config), None


def act_in_episode(
    key: jax.Array, state: State, obs: PyTree, config: Config, episode: jax.Array
) -> tuple[jax.Array, None]:
    """For each observation, the action of the candidate that its episode in the batch scores."""

    def one(params: PyTree, obs: PyTree) -> jax.Array:
        actions = _actions(params, state, jax.tree.map(lambda x: x[None], obs), config)
        return jax.tree.map(lambda x: x[0], actions)

    params = state.candidates
    if is_traced(episode) or not np.array_equal(episode, np.arange(config.population)):
        params = jax.tree.map(lambda x: x[episode % config.population], params)  # a slow copy
    return jax.vmap(one)(params, obs), None


@explains_misuse
def update(
    key: jax.Array, state: State, batch: Transition, config: Config
) -> tuple[State, Metrics]:
    """Refit to `[time, episode, ...]`, where episode i scores candidate `i % population`."""
    batch = check_episodes(batch, state.spec)
    if batch.mask.shape[1] % config.population:
        raise InputError(
            f"Each of the {config.population} candidates needs as many episodes as the rest."
        )
    totals = (returns.powers(config.gamma, len(batch.mask))[:, None] * batch.reward).sum(0)
    scores = totals.reshape(-1, config.population).mean(0)
    search = tell(state.search, state.candidates, scores, config)
    spread = optax.tree.sum(search.std) / optax.tree.size(search.std)
    metrics = Metrics(scores.mean(), scores.max(), spread)
    if state.variables is not None:
        inputs = encoded(state.spec, merge_axes(without_blank_obs(batch).obs), config)
        seen = observed(
            key, _policy(state.spec, config), {**search.mean, **state.variables}, inputs
        )
        state = state.replace(variables=others_of(seen))
    return state.replace(search=search, candidates=ask(key, search, config)), metrics


def _policy(spec: Spec, config: Config) -> Head:
    return Head(actor_torso(spec, config), sum(x.width for x in jax.tree.leaves(spec.action)))


def _actions(weights: PyTree, state: State, obs: PyTree, config: Config) -> PyTree:
    spec, params = state.spec, {**weights, **(state.variables or {})}
    outputs = apply(_policy(spec, config), params, actor_inputs(spec, obs, config))

    def best(space: Any, outputs: jax.Array, mask: Any) -> jax.Array:
        if isinstance(space, Box):
            return space.from_unit(outputs.reshape(-1, *space.shape))
        return space.scores(outputs, mask).argmax(-1)

    spaces, structure = jax.tree.flatten(spec.action)
    each = columns(outputs, spaces)
    return jax.tree.unflatten(structure, map(best, spaces, each, masks.of_parts(spec, obs)))


ALGORITHM = Algorithm("cem", Config, init, act, update, act_in_episode=act_in_episode)
