"""jaxrl through `jaxrl.train`, which also logs learning curves and builds the result's tables."""

from typing import Any

import optax
from contenders import workloads as w
from contenders.timing import Counts, Prepared, adam_counts

import jaxrl

NOTES = {"reinforce": "also computes each episode's own gradient, to report their variance"}


def make_config(work: w.Workload) -> Any:
    network = jaxrl.MLP(work.hidden, layer_norm=work.algorithm == "pqn")
    if work.channels:
        network = jaxrl.ConvNet((work.channels,), 3, work.hidden)
    if work.memory:
        network = jaxrl.Recurrent(network, work.memory)
    base = {"network": network, "num_envs": work.num_envs}
    adam = dict(base, gamma=w.GAMMA, learning_rate=w.LEARNING_RATE, max_grad_norm=None)
    replay = dict(
        adam,
        batch_size=work.batch_size,
        buffer_size=work.buffer_size,
        learning_starts=work.warm_up,
        replay_ratio=1 / work.num_envs,
    )
    rollout = dict(adam, rollout_length=work.rollout)
    advantages = dict(rollout, gae_lambda=w.GAE_LAMBDA, entropy_weight=w.ENTROPY_WEIGHT)
    epochs = {"epochs": work.epochs, "minibatches": work.minibatches}
    epsilon = {
        "epsilon_start": w.EPSILON_START,
        "epsilon_end": w.EPSILON_END,
        "epsilon_steps": w.EPSILON_STEPS,
    }
    linear = {
        "gamma": w.GAMMA,
        "learning_rate": w.STEP_SIZE,
        "epsilon_start": w.EPSILON,
        "epsilon_end": w.EPSILON,
    }
    settings = {
        "dqn": dict(replay, **epsilon, target="max", loss="mse", target_period=work.target_period),
        "ppo": dict(advantages, **epochs),
        "pqn": dict(rollout, **epochs, **epsilon, td_lambda=w.Q_LAMBDA),
        "sac": dict(replay, tau=w.TAU),
        "td3": dict(replay, tau=w.TAU),
        "cem": dict(
            base,
            population=work.num_envs,
            elite_fraction=w.ELITE_FRACTION,
            extra_std=0,
            shared_luck=True,
        ),
        "a2c": advantages,
        "reinforce": dict(adam, batch_episodes=work.num_envs, discount_weights=False),
        "dyna_q": dict(linear, model="last_outcome", planning_steps=work.planning_steps),
        "q_learning": linear,
        "sarsa": dict(
            linear,
            network=jaxrl.TileCoding(w.TILINGS, w.TILES),
            learning_rate=w.STEP_SIZE / w.TILINGS,
        ),
    }
    return getattr(jaxrl, work.algorithm).Config(**settings[work.algorithm])


def count(state: Any) -> Counts:
    if hasattr(state, "search"):
        return Counts(optax.tree.size(state.search.mean), int(state.search.generation))
    if hasattr(state, "estimates"):
        return Counts(optax.tree.size(state.estimates), int(state.updates))
    return adam_counts(state)


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    config = make_config(work)

    def train() -> jaxrl.Result:
        return jaxrl.train(work.env, config, steps, seeds, progress=False, eval_episodes=0)

    def run() -> tuple[float, Counts]:
        result = train()
        assert result.steps == steps, f"took {result.steps} steps, not {steps}"
        return result.run_seconds, count(result.state())

    return Prepared(train().compile_seconds, run)
