"""The standard workloads: plain DQN on vectors, small images and Atari's, and plain PPO."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.algorithms import dqn, ppo
from jaxrl.algorithms.parts.inputs import example, torso
from jaxrl.core.spec import Spec
from jaxrl.envs.make import make_env
from jaxrl.envs.wrappers import FrameStack, ImageWrapper
from jaxrl.networks.heads import Head
from jaxrl.networks.layers import Conv, Dense
from jaxrl.networks.torsos import MLP, ConvNet


@dataclasses.dataclass(frozen=True)
class Screen(ImageWrapper):
    """A MinAtar game as 84x84 grey bytes, which cost a network what Atari's do."""

    def _shown(self, image: jax.Array) -> jax.Array:
        shades = jnp.linspace(60, 255, image.shape[-1])
        grey = jnp.uint8((image * shades).max(-1))
        return jnp.pad(grey.repeat(8, 0).repeat(8, 1), 2)[..., None]

    def observation_space(self, params: Any) -> Any:
        space = super().observation_space(params)
        return type(space)(0, 255, space.shape, jnp.uint8)


class Workload(NamedTuple):
    """`iterations` is a length that takes a CPU core a few tenths of a second."""

    env: Any
    config: Any
    iterations: int
    gpu_seeds: tuple[int, ...] = (1, 128, 2_048)

    def with_envs(self, num_envs: int) -> "Workload":
        """One update of DQN after each step of so many environments."""
        config = self.config.replace(num_envs=num_envs, replay_ratio=1 / num_envs)
        shorter = max(1, num_envs // 256)  # as each iteration takes longer
        return self._replace(config=config, iterations=max(1, self.iterations // shorter))


_ADAM: Any = {"max_grad_norm": None, "learning_rate": 2.5e-4}
_PLAIN = dqn.Config(target="max", loss="mse", epsilon_steps=250_000, **_ADAM)
_CARTPOLE = _PLAIN.replace(
    network=MLP((120, 84)), batch_size=128, buffer_size=10_000, target_period=50
)
_MINATAR = _PLAIN.replace(network=ConvNet(), batch_size=32, buffer_size=100_000, target_period=250)
_ATARI = _MINATAR.replace(  # the network of Mnih et al. (2015)
    network=ConvNet((32, 64, 64), (8, 4, 3), (512,), (4, 2, 1)),
    buffer_size=10_000,
    learning_starts=100,
)
_PPO = ppo.Config(network=MLP(), num_envs=4, rollout_length=128, entropy_weight=0.01, **_ADAM)
_SCREENS = make_env("Breakout-MinAtar", wrappers=[Screen, FrameStack])
WORKLOADS = {
    "cartpole": Workload("CartPole-v1", _CARTPOLE, 2_000).with_envs(10),
    "minatar": Workload("Breakout-MinAtar", _MINATAR, 400).with_envs(4),
    "atari": Workload(_SCREENS, _ATARI, 15, (1, 8, 64)).with_envs(4),
    "ppo": Workload("CartPole-v1", _PPO, 100),
}


def matrix_flops(spec: Spec, config: Any) -> int:
    """The operations in one iteration's matrix products, counting a multiply-add as two."""
    forward, both_ways = _passes(spec, config, spec.num_actions)
    if isinstance(config, dqn.Config):  # it acts, and each sample has a target's pass too
        return forward * config.num_envs + (forward + both_ways) * config.batch_size
    value, value_both_ways = _passes(spec, config, 1)  # at a step's start, and at its end
    each_step = forward + 2 * value + config.epochs * (both_ways + value_both_ways)
    return int(each_step * config.num_envs * config.rollout_length)


def _passes(spec: Spec, config: Any, outputs: int) -> tuple[int, int]:
    """The operations for one observation: forward, and forward and back."""
    layers: list[int] = []

    def count(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        if isinstance(layer := context.module, Dense) and context.method_name == "__call__":
            output, (inputs,) = call(*arguments, **keywords), arguments
            terms = inputs.shape[-1] * (layer.size**2 if isinstance(layer, Conv) else 1)
            layers.append(2 * terms * output.size)
            return output
        return call(*arguments, **keywords)

    with nn.intercept_methods(count):
        network = Head(torso(spec, config), outputs)
        jax.eval_shape(network.init, jax.random.key(0), example(spec, config))
    return sum(layers), 3 * sum(layers) - layers[0]  # the input needs no gradient
