"""jaxnasium, on the same gymnax tasks through its own wrapper, with its logging off."""

from typing import Any

import equinox as eqx
import gymnax
import jax
from contenders import workloads as w
from contenders.timing import Prepared, vmapped
from jaxnasium import algorithms
from jaxnasium.algorithms.architectures import CNN, MLP
from jaxnasium.wrappers import GymnaxWrapper

_SAMPLING = "samples replay at a cost that grows with the buffer"
NOTES = {
    "dqn": f"has no hard target sync, so it averages the target at every update; {_SAMPLING}",
    "ppo": "also clips the value loss",
    "sac": f"draws a batch each for the critics, the actor and the temperature; {_SAMPLING}",
}


class NormalizedMLP(eqx.Module):
    """PQN's network: layer normalization before each ReLU."""

    layers: list[tuple[eqx.nn.Linear, eqx.nn.LayerNorm]]
    out_features: int = eqx.field(static=True)

    def __init__(self, in_features: int, *, key: jax.Array, hidden_sizes: tuple[int, ...]) -> None:
        dense = MLP(in_features, key=key, hidden_sizes=hidden_sizes).layers
        self.layers = [(layer, eqx.nn.LayerNorm(layer.out_features)) for layer in dense]
        self.out_features = hidden_sizes[-1]

    def __call__(self, x: jax.Array, *, key: Any = None) -> jax.Array:
        for dense, normalize in self.layers:
            x = jax.nn.relu(normalize(dense(x)))
        return x


def make_algorithm(work: w.Workload, steps: int) -> Any:
    body = NormalizedMLP if work.algorithm == "pqn" else MLP
    network = {"body": eqx.Partial(body, hidden_sizes=work.hidden)}
    if work.channels:
        network["obs_architecture_2d"] = CNN.with_params(
            out_channels=(work.channels,), kernel_sizes=(3,), strides=(1,), padding=(0,)
        )
    rate = {"learning_rate_start": w.LEARNING_RATE}
    replay = {
        "update_every": work.num_envs,
        "replay_buffer_size": work.buffer_size,
        "batch_size": work.batch_size,
    }
    rollout = {
        "num_steps": work.rollout,
        "num_epochs": work.epochs,
        "num_minibatches": work.minibatches,
    }
    epsilon = {
        "epsilon_start": w.EPSILON_START,
        "epsilon_end": w.EPSILON_END,
        "exploration_fraction": w.EPSILON_STEPS / steps,
    }
    settings = {
        "dqn": dict(rate, **replay, **epsilon, num_updates=1, tau=1 / work.target_period),
        "ppo": dict(
            rate,
            **rollout,
            actor_kwargs=network,
            gae_lambda=w.GAE_LAMBDA,
            ent_coef_start=w.ENTROPY_WEIGHT,
            ent_coef_end=None,
        ),
        "pqn": dict(rate, **rollout, **epsilon, q_lambda=w.Q_LAMBDA),
        "sac": dict(
            replay,
            **{f"learning_rate_{x}_start": w.LEARNING_RATE for x in ("actor", "critics", "alpha")},
            actor_kwargs=network,
            critics_num_updates=1,
            tau=w.TAU,
            init_alpha=1.0,
            target_entropy_scale_end=None,
        ),
    }
    return getattr(algorithms, work.algorithm.upper())(
        num_envs=work.num_envs,
        gamma=w.GAMMA,
        warmup_steps=work.warm_up,
        total_timesteps=steps - work.warm_up,  # its warm-up comes on top
        critic_kwargs=network,
        max_grad_norm=None,
        normalize_observations=False,
        normalize_rewards=False,
        log_function=None,
        reduce_metrics_fn=None,
        **settings[work.algorithm],
    )


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    algorithm, env = make_algorithm(work, steps), GymnaxWrapper(gymnax.make(work.env)[0])
    return vmapped(lambda key: eqx.filter(algorithm.train(key, env)[0], eqx.is_array), seeds)
