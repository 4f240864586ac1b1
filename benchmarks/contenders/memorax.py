"""memorax's recurrent PPO, on the gymnax 0.0.9 that it needs."""

import importlib.util
import sys
from typing import Any

import flax.linen as nn
import gymnax
import jax
import optax
from contenders import workloads as w
from contenders.timing import Counts, Prepared, adam_counts, vmapped

# Its `__init__` would import every logging service.
sys.modules["memorax"] = importlib.util.module_from_spec(importlib.util.find_spec("memorax"))
from memorax import networks  # noqa: E402
from memorax.algorithms.ppo import PPO, PPOConfig  # noqa: E402

NOTES = {"ppo": "treats a time limit as a termination; its GRUs' extra biases are not counted"}


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    env, params = gymnax.make(work.env)

    def network(head: nn.Module) -> nn.Module:
        layers = tuple(x for width in work.hidden for x in (nn.Dense(width), nn.relu))
        inputs = networks.FeatureExtractor(nn.Sequential(layers))
        return networks.Network(inputs, networks.RNN(cell=nn.GRUCell(work.memory)), head)

    config = PPOConfig(
        name="ppo",
        num_envs=work.num_envs,
        num_eval_envs=0,
        num_steps=work.rollout,
        gamma=w.GAMMA,
        gae_lambda=w.GAE_LAMBDA,
        num_minibatches=work.minibatches,
        update_epochs=work.epochs,
        normalize_advantage=True,
        clip_coef=0.2,
        clip_vloss=False,
        ent_coef=w.ENTROPY_WEIGHT,
        vf_coef=1.0,
    )
    heads = networks.heads.Categorical(env.num_actions), networks.heads.VNetwork()
    agent = PPO(config, env, params, *map(network, heads), *[optax.adam(w.LEARNING_RATE)] * 2)

    def train(key: jax.Array) -> Any:
        _, state, _ = agent.train(*agent.init(key), steps)
        return state.actor_optimizer_state, state.critic_optimizer_state

    def count(state: Any) -> Counts:
        counts = adam_counts(state)
        return counts._replace(parameters=counts.parameters - 2 * work.memory)

    return vmapped(train, seeds, count)
