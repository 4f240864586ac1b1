"""DQN and PPO fused into one scan, as one would first write them with flax and optax."""

from typing import Any

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from contenders import workloads as w
from contenders.plain_jax import discounted_sums, mlp
from contenders.timing import Prepared, vmapped

NOTES = {"ppo": "treats a time limit as a termination, which saves a pass of the critic"}


class World:
    """A workload's parallel environments."""

    def __init__(self, work: w.Workload) -> None:
        (self.env, self.params), self.count = gymnax.make(work.env), work.num_envs

    def reset(self, key: jax.Array) -> Any:
        return jax.vmap(lambda key: self.env.reset(key, self.params))(self._keys(key))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        return jax.vmap(lambda *x: self.env.step(*x, self.params))(self._keys(key), state, action)

    def _keys(self, key: jax.Array) -> jax.Array:
        return jax.random.split(key, self.count)


def chosen(values: jax.Array, action: jax.Array) -> jax.Array:
    return values[jnp.arange(len(action)), action]


def dqn(work: w.Workload, steps: int) -> Any:
    world, adam = World(work), optax.adam(w.LEARNING_RATE)
    network = mlp(work.hidden, world.env.num_actions)
    if work.channels:
        convolution = nn.Conv(work.channels, (3, 3), padding="VALID")
        network = nn.Sequential([convolution, nn.relu, lambda x: x.reshape(len(x), -1), network])
    schedule = optax.linear_schedule(w.EPSILON_START, w.EPSILON_END, w.EPSILON_STEPS)

    def collect(key: jax.Array, step: Any, params: Any, envs: Any, buffer: Any) -> Any:
        (obs, state), keys = envs, jax.random.split(key, 3)
        explores = jax.random.bernoulli(keys[0], schedule(step), (work.num_envs,))
        guess = jax.random.randint(keys[1], explores.shape, 0, world.env.num_actions)
        action = jnp.where(explores, guess, network.apply(params, obs).argmax(1))
        *envs, reward, terminated, _, info = world.step(keys[2], state, action)
        fields = obs, action, reward, w.GAMMA * ~terminated, info["final_observation"]
        write = jax.lax.dynamic_update_slice_in_dim
        pairs = zip(buffer, fields, strict=True)
        return tuple(envs), [write(old, new, step % work.buffer_size, 0) for old, new in pairs]

    def loss(params: Any, target: Any, batch: Any) -> jax.Array:
        obs, action, reward, discount, next_obs = batch
        aim = reward + discount * network.apply(target, next_obs).max(1)
        return jnp.mean((aim - chosen(network.apply(params, obs), action)) ** 2)

    def train(key: jax.Array) -> Any:
        reset_key, init_key, key = jax.random.split(key, 3)
        envs = world.reset(reset_key)
        params = network.init(init_key, envs[0])

        def warm_up(carry: Any, step: jax.Array) -> Any:
            return collect(jax.random.fold_in(key, step), step, params, *carry), None

        def iteration(carry: Any, step: jax.Array) -> Any:
            params, adam_state, target, *rest = carry
            collect_key, sample_key = jax.random.split(jax.random.fold_in(key, step))
            envs, buffer = collect(collect_key, step, params, *rest)
            filled = jnp.minimum(step + work.num_envs, work.buffer_size)
            rows = jax.random.randint(sample_key, (work.batch_size,), 0, filled)
            grads = jax.grad(loss)(params, target, [x[rows] for x in buffer])
            change, adam_state = adam.update(grads, adam_state)
            params = optax.apply_updates(params, change)
            due = step // work.num_envs % work.target_period == 0
            target = jax.lax.cond(due, lambda: params, lambda: target)
            return (params, adam_state, target, envs, buffer), None

        examples = envs[0][0], jnp.int32(0), jnp.float32(0), jnp.float32(0), envs[0][0]
        buffer = [jnp.zeros((work.buffer_size, *x.shape), x.dtype) for x in examples]
        rest, _ = jax.lax.scan(warm_up, (envs, buffer), jnp.arange(0, work.warm_up, work.num_envs))
        carry = params, adam.init(params), params, *rest
        return jax.lax.scan(iteration, carry, jnp.arange(work.warm_up, steps, work.num_envs))[0][:2]

    return train


def ppo(work: w.Workload, steps: int) -> Any:
    world, adam = World(work), optax.adam(w.LEARNING_RATE)
    actor, critic = mlp(work.hidden, world.env.num_actions), mlp(work.hidden, 1)

    def loss(params: Any, batch: Any) -> jax.Array:
        obs, action, old_log_prob, advantage, aim = batch
        log_probs = jax.nn.log_softmax(actor.apply(params[0], obs))
        ratio = jnp.exp(chosen(log_probs, action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(1)
        fit = optax.l2_loss(critic.apply(params[1], obs)[:, 0], aim)
        return jnp.mean(fit - gain - w.ENTROPY_WEIGHT * entropy)

    def iteration(carry: Any, key: jax.Array) -> Any:
        (params, adam_state, envs), (play_key, order_key) = carry, jax.random.split(key)

        def step(envs: Any, key: jax.Array) -> Any:
            (obs, state), (act_key, env_key) = envs, jax.random.split(key)
            log_probs = jax.nn.log_softmax(actor.apply(params[0], obs))
            action = jax.random.categorical(act_key, log_probs)
            *envs, reward, terminated, truncated, _ = world.step(env_key, state, action)
            discount = w.GAMMA * ~(terminated | truncated)
            return tuple(envs), (obs, action, chosen(log_probs, action), reward, discount)

        envs, rollout = jax.lax.scan(step, envs, jax.random.split(play_key, work.rollout))
        obs, action, log_prob, reward, discount = rollout
        value = critic.apply(params[1], jnp.concatenate([obs, envs[0][None]]))[..., 0]
        errors = reward + discount * value[1:] - value[:-1]
        advantage = discounted_sums(errors, w.GAE_LAMBDA * discount)
        fields = obs, action, log_prob, advantage, advantage + value[:-1]
        samples = [x.reshape(reward.size, *x.shape[2:]) for x in fields]

        def learn(learner: Any, rows: jax.Array) -> Any:
            grads = jax.grad(loss)(learner[0], [x[rows] for x in samples])
            change, adam_state = adam.update(grads, learner[1])
            return (optax.apply_updates(learner[0], change), adam_state), None

        order_keys = jax.random.split(order_key, work.epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, reward.size))(order_keys)
        minibatches = orders.reshape(work.epochs * work.minibatches, -1)
        return (*jax.lax.scan(learn, (params, adam_state), minibatches)[0], envs), None

    def train(key: jax.Array) -> Any:
        reset_key, actor_key, critic_key, key = jax.random.split(key, 4)
        envs = world.reset(reset_key)
        params = actor.init(actor_key, envs[0]), critic.init(critic_key, envs[0])
        keys = jax.random.split(key, steps // (work.num_envs * work.rollout))
        return jax.lax.scan(iteration, (params, adam.init(params), envs), keys)[0][:2]

    return train


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    return vmapped({"dqn": dqn, "ppo": ppo}[work.algorithm](work, steps), seeds)
