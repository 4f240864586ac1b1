"""The standard workloads: plain DQN, with one update after each step of all environments."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax

from jaxrl.algorithms import dqn
from jaxrl.algorithms.parts.inputs import example, torso
from jaxrl.core.spec import Spec
from jaxrl.networks.layers import Conv, Dense
from jaxrl.networks.torsos import MLP, ConvNet


class Workload(NamedTuple):
    """`iterations` is a length that takes a CPU core a few tenths of a second."""

    env: str
    config: dqn.Config
    iterations: int

    def with_envs(self, num_envs: int) -> "Workload":
        """The same work for each iteration's update, with more or fewer environments."""
        config = self.config.replace(num_envs=num_envs, replay_ratio=1 / num_envs)
        return self._replace(config=config)


_PLAIN = dqn.Config(
    target="max", loss="mse", max_grad_norm=None, learning_rate=2.5e-4, epsilon_steps=250_000
)
_CARTPOLE = _PLAIN.replace(
    network=MLP((120, 84)), batch_size=128, buffer_size=10_000, target_period=50
)
_MINATAR = _PLAIN.replace(network=ConvNet(), batch_size=32, buffer_size=100_000, target_period=250)
WORKLOADS = {
    "cartpole": Workload("CartPole-v1", _CARTPOLE, 3_000).with_envs(10),
    "minatar": Workload("Breakout-MinAtar", _MINATAR, 800).with_envs(4),
}


def matrix_flops(spec: Spec, config: dqn.Config) -> int:
    """The operations in one iteration's matrix products, counting a multiply-add as two."""
    layers: list[int] = []

    def count(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        if isinstance(layer := context.module, Dense) and context.method_name == "__call__":
            output, (inputs,) = call(*arguments, **keywords), arguments
            terms = layer.size**2 * len(inputs) if isinstance(layer, Conv) else inputs.shape[-1]
            layers.append(2 * terms * output.size)
            return output
        return call(*arguments, **keywords)

    with nn.intercept_methods(count):
        network = dqn.QNetwork(torso(spec, config), spec, config.dueling)
        jax.eval_shape(network.init, jax.random.key(0), example(spec, config))
    # A sample has a target pass, an online one, and two products back, less the input's gradient.
    return sum(layers) * config.num_envs + (4 * sum(layers) - layers[0]) * config.batch_size
