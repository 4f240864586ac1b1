"""rejax, on the gymnax 0.0.9 that it needs. It treats a time limit as a termination."""

from typing import Any

import flax.linen as nn
import jax
import rejax
from contenders import workloads as w
from contenders.timing import Prepared, vmapped
from rejax.networks import DiscreteQNetwork, EpsilonGreedyPolicy

_SAMPLING = "samples replay without replacement, at a cost that grows with the buffer"
NOTES = {
    "dqn": _SAMPLING,
    "ppo": "also clips the value loss",
    "sac": _SAMPLING,
    "td3": f"{_SAMPLING}; the actor's loss uses both critics",
}


class ConvQNetwork(DiscreteQNetwork):
    channels: int

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        return super().__call__(nn.relu(nn.Conv(self.channels, (3, 3), padding="VALID")(obs)))


def make_algorithm(work: w.Workload, steps: int) -> Any:
    replay = {"buffer_size": work.buffer_size, "batch_size": work.batch_size, "polyak": 1 - w.TAU}
    # Learning starts once fill_buffer is exceeded: by SAC after a step, by the others before it.
    replay["fill_buffer"] = work.warm_up - (work.algorithm != "sac")
    rollout = {
        "num_steps": work.rollout,
        "num_epochs": work.epochs,
        "num_minibatches": work.minibatches,
    }
    epsilon = {
        "eps_start": w.EPSILON_START,
        "eps_end": w.EPSILON_END,
        "exploration_fraction": w.EPSILON_STEPS / steps,
    }
    hard_sync = {"polyak": 0.0, "target_update_freq": work.target_period * work.num_envs}
    settings = {
        "dqn": replay | epsilon | hard_sync | {"ddqn": False},
        "ppo": dict(rollout, gae_lambda=w.GAE_LAMBDA, ent_coef=w.ENTROPY_WEIGHT),
        "pqn": dict(rollout, **epsilon, td_lambda=w.Q_LAMBDA),
        "sac": replay,
        "td3": dict(replay, exploration_noise=0.2),
    }
    algorithm = getattr(rejax, work.algorithm.upper()).create(
        env=work.env,
        num_envs=work.num_envs,
        gamma=w.GAMMA,
        learning_rate=w.LEARNING_RATE,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        **settings[work.algorithm],
    )
    layers: dict[str, Any] = {"hidden_layer_sizes": work.hidden}
    if work.algorithm != "pqn":  # whose activation is already layer normalization and ReLU
        layers["activation"] = nn.relu
    names = [name for name in ("agent", "actor", "critic") if hasattr(algorithm, name)]
    networks = {name: getattr(algorithm, name).clone(**layers) for name in names}
    if work.channels:
        sizes = {"action_dim": algorithm.action_dim, "channels": work.channels}
        networks["agent"] = EpsilonGreedyPolicy(ConvQNetwork)(**layers, **sizes)
    return algorithm.replace(eval_callback=lambda *_: None, **networks)


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    algorithm = make_algorithm(work, steps)

    def train(key: jax.Array) -> list[Any]:
        state, _ = algorithm.train(key)
        return [value for name, value in vars(state).items() if name.endswith("_ts")]  # no replay

    return vmapped(train, seeds)
