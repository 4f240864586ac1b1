"""The cross-entropy method from evosax's `SimpleES`, scored by its own gymnax rollouts."""

from typing import Any

import jax
import optax
from contenders import workloads as w
from contenders.timing import Counts, Prepared, vmapped
from evosax.algorithms import SimpleES
from evosax.problems import MLP, GymnaxProblem

NOTES = {"cem": "SimpleES with a full refit, which measures the elites' spread about the old mean"}


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    # Pendulum's one action lies in [-2, 2].
    policy = MLP((*work.hidden, 1), activation=jax.nn.relu, output_fn=lambda x, key: 2 * x)
    problem = GymnaxProblem(work.env, policy, work.rollout, use_normalize_obs=False)
    mean = optax.tree.zeros_like(problem.sample(jax.random.key(0)))
    search = SimpleES(work.num_envs, mean)
    search.elite_ratio = w.ELITE_FRACTION
    params, problem_state = (
        search.default_params.replace(c_std=1.0),
        problem.init(jax.random.key(0)),
    )

    def generation(state: Any, key: jax.Array) -> tuple[Any, None]:
        ask_key, play_key, tell_key = jax.random.split(key, 3)
        candidates, state = search.ask(ask_key, state, params)
        returns, _, _ = problem.eval(play_key, candidates, problem_state)
        return search.tell(tell_key, candidates, -returns, state, params)[0], None

    def train(key: jax.Array) -> Any:
        keys = jax.random.split(key, steps // (work.num_envs * work.rollout))
        return jax.lax.scan(generation, search.init(key, mean, params), keys)[0]

    return vmapped(train, seeds, lambda x: Counts(x.mean.size, int(x.generation_counter)))
