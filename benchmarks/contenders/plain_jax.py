"""A2C and REINFORCE as one would first write them in JAX, since no peer has either."""

from typing import Any

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from contenders import workloads as w
from contenders.timing import Prepared, vmapped

NOTES = {"a2c": "treats a time limit as a termination, which saves a pass of the critic"}


def mlp(hidden: tuple[int, ...], outputs: int) -> nn.Module:
    layers = [layer for width in hidden for layer in (nn.Dense(width), nn.relu)]
    return nn.Sequential([*layers, nn.Dense(outputs)])


def discounted_sums(terms: jax.Array, discounts: jax.Array) -> jax.Array:
    def add(later: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        total = step[0] + step[1] * later
        return total, total

    return jax.lax.scan(add, jnp.zeros_like(terms[0]), (terms, discounts), reverse=True)[1]


class A2C:
    """For CartPole's two actions."""

    def __init__(self, hidden: tuple[int, ...]) -> None:
        self.actor, self.critic = mlp(hidden, 2), mlp(hidden, 1)

    def init(self, key: jax.Array, obs: jax.Array) -> Any:
        actor_key, critic_key = jax.random.split(key)
        return self.actor.init(actor_key, obs), self.critic.init(critic_key, obs)

    def act(self, params: Any, key: jax.Array, obs: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.actor.apply(params[0], obs))

    def loss(self, params: Any, rollout: Any, last_obs: jax.Array) -> jax.Array:
        obs, action, reward, discount = rollout
        value = self.critic.apply(params[1], jnp.concatenate([obs, last_obs[None]]))[..., 0]
        fixed = jax.lax.stop_gradient(value)
        errors = reward + discount * fixed[1:] - fixed[:-1]
        advantage = discounted_sums(errors, w.GAE_LAMBDA * discount)
        log_probs = jax.nn.log_softmax(self.actor.apply(params[0], obs))
        log_prob = jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        value_loss = optax.l2_loss(value[:-1], fixed[:-1] + advantage)
        return jnp.mean(value_loss - log_prob * advantage - w.ENTROPY_WEIGHT * entropy)


class Reinforce:
    """For Pendulum, where one rollout is one whole episode and the action lies in [-2, 2]."""

    def __init__(self, hidden: tuple[int, ...]) -> None:
        self.actor = mlp(hidden, 1)

    def init(self, key: jax.Array, obs: jax.Array) -> Any:
        return self.actor.init(key, obs), jnp.log(jnp.full(1, 2.0, jnp.float32))

    def act(self, params: Any, key: jax.Array, obs: jax.Array) -> jax.Array:
        mean = self.actor.apply(params[0], obs)
        return mean + jnp.exp(params[1]) * jax.random.normal(key, mean.shape)

    def loss(self, params: Any, rollout: Any, last_obs: jax.Array) -> jax.Array:
        obs, action, reward, discount = rollout
        to_go, mean = discounted_sums(reward, discount), self.actor.apply(params[0], obs)
        log_prob = jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(params[1])).sum(-1)
        return -(log_prob * (to_go - to_go.mean(1, keepdims=True))).sum(0).mean()


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    agent = {"a2c": A2C, "reinforce": Reinforce}[work.algorithm](work.hidden)
    (env, env_params), adam = gymnax.make(work.env), optax.adam(w.LEARNING_RATE)

    def iteration(carry: Any, key: jax.Array) -> tuple[Any, None]:
        params, adam_state, envs = carry

        def step(envs: Any, key: jax.Array) -> Any:
            (obs, state), keys = envs, jax.random.split(key, 1 + work.num_envs)
            action = agent.act(params, keys[0], obs)
            next_obs, state, reward, terminated, truncated, _ = jax.vmap(env.step, (0, 0, 0, None))(
                keys[1:], state, action, env_params
            )
            return (next_obs, state), (obs, action, reward, w.GAMMA * ~(terminated | truncated))

        envs, rollout = jax.lax.scan(step, envs, jax.random.split(key, work.rollout))
        change, adam_state = adam.update(jax.grad(agent.loss)(params, rollout, envs[0]), adam_state)
        return (optax.apply_updates(params, change), adam_state, envs), None

    def train(key: jax.Array) -> Any:
        reset_key, init_key, key = jax.random.split(key, 3)
        reset_keys = jax.random.split(reset_key, work.num_envs)
        envs = jax.vmap(env.reset, (0, None))(reset_keys, env_params)
        params = agent.init(init_key, envs[0])
        keys = jax.random.split(key, steps // (work.num_envs * work.rollout))
        return jax.lax.scan(iteration, (params, adam.init(params), envs), keys)[0][:2]

    return vmapped(train, seeds)
