"""The work that every contender is given.

All sides use float32, ReLU, Adam and the same task, with no gradient clipping, no running
normalization and no evaluation. Episodic methods run on Pendulum, whose episodes all last 200
steps, so that the work does not depend on how well a side learns. CEM's candidates share their
random numbers, as evosax's always do.
"""

import dataclasses

GAMMA = 0.99
LEARNING_RATE = 2.5e-4
EPSILON_START, EPSILON_END, EPSILON_STEPS = 1.0, 0.05, 250_000
TAU = 0.005
GAE_LAMBDA, Q_LAMBDA, ENTROPY_WEIGHT = 0.95, 0.65, 0.01
ELITE_FRACTION = 0.25
# For tables and tile coding.
EPSILON, STEP_SIZE, TILINGS, TILES = 0.1, 0.1, 8, 8


@dataclasses.dataclass(frozen=True)
class Workload:
    """An iteration takes `rollout` steps in each of `num_envs` environments, and then learns."""

    algorithm: str
    env: str
    peers: tuple[str, ...]
    cpu_iterations: tuple[int, int]  # for one seed, and for more
    gpu_iterations: tuple[int, int]  # for under a thousand seeds, and for more
    cpu_seeds: tuple[int, ...] = (1, 32)
    gpu_seeds: tuple[int, ...] = (1, 128, 2048)
    num_envs: int = 1
    rollout: int = 1
    hidden: tuple[int, ...] = (64, 64)
    channels: int = 0  # of a first, unpadded 3x3 convolution
    memory: int = 0  # the size of a GRU after the hidden layers
    warm_up: int = 0  # steps before the first iteration
    batch_size: int = 128
    buffer_size: int = 10_000
    target_period: int = 1  # updates
    epochs: int = 4
    minibatches: int = 4
    planning_steps: int = 0

    @property
    def start_steps(self) -> int:
        """Of a run that stands for allocating replay and warming up, or 0 if there is neither."""
        return self.warm_up and self.warm_up + 2 * self.num_envs

    def steps(self, on_cpu: bool, seeds: int, scale: float) -> int:
        """Environment steps in one seed's run."""
        count = self.cpu_iterations[seeds > 1] if on_cpu else self.gpu_iterations[seeds >= 1000]
        even = 2 * max(1, round(count * scale / 2))  # TD3 works in pairs of updates
        return self.warm_up + even * self.num_envs * self.rollout


_BOTH = ("rejax", "jaxnasium")
_ALL = ("untuned", *_BOTH)
_BASELINES = ("stable_baselines3", "sbx")
_NUMPY = ("plain_numpy", "vector_numpy")
_ALONE = {"cpu_seeds": (1,), "gpu_seeds": (1,)}
_SWEEP = {"cpu_seeds": (1000,), "gpu_seeds": (1000,)}

# fmt: off
WORKLOADS = {
    "cartpole": Workload(
        "dqn", "CartPole-v1", _ALL, (3900, 800), (2000, 300),
        num_envs=10, hidden=(120, 84), warm_up=1000, target_period=50,
    ),
    "minatar": Workload(
        "dqn", "Breakout-MinAtar", _ALL, (1000, 250), (750, 100), cpu_seeds=(1, 8),
        num_envs=4, hidden=(128,), channels=16, warm_up=1000, target_period=250,
        batch_size=32, buffer_size=100_000,
    ),
    "ppo": Workload("ppo", "CartPole-v1", _ALL, (300, 16), (40, 16), num_envs=4, rollout=128),
    "gru-narrow": Workload(
        "ppo", "CartPole-v1", ("memorax",), (16, 4), (10, 4), cpu_seeds=(1,),
        num_envs=4, rollout=128, hidden=(128,), memory=128,
    ),
    "gru-wide": Workload(
        "ppo", "CartPole-v1", ("memorax",), (16, 4), (10, 4), cpu_seeds=(1,),
        num_envs=64, rollout=32, hidden=(64,), memory=64,
    ),
    "pqn": Workload(
        "pqn", "CartPole-v1", _BOTH, (80, 6), (30, 4), num_envs=32, rollout=64, minibatches=16,
    ),
    "sac": Workload(
        "sac", "Pendulum-v1", _BOTH, (1500, 400), (1000, 150), cpu_seeds=(1, 8), warm_up=200,
    ),
    "td3": Workload(
        "td3", "Pendulum-v1", ("rejax",), (2000, 500), (1000, 150), cpu_seeds=(1, 8), warm_up=200,
    ),
    "cem": Workload(
        "cem", "Pendulum-v1", ("evosax",), (200, 16), (40, 10),
        num_envs=64, rollout=200, hidden=(32,),
    ),
    "a2c": Workload(
        "a2c", "CartPole-v1", ("plain_jax",), (3000, 200), (300, 200), num_envs=8, rollout=16,
    ),
    "reinforce": Workload(
        "reinforce", "Pendulum-v1", ("plain_jax",), (150, 12), (30, 10), num_envs=16, rollout=200,
    ),
    # With the settings of the Stable-Baselines3 zoo, and with eight times larger minibatches.
    "lunar-lander": Workload(
        "ppo", "gymnasium/LunarLander-v3", _BASELINES, (2, 2), (2, 2), **_ALONE,
        num_envs=16, rollout=1024, minibatches=256,
    ),
    "lunar-lander-large": Workload(
        "ppo", "gymnasium/LunarLander-v3", _BASELINES, (2, 2), (2, 2), **_ALONE,
        num_envs=16, rollout=1024, minibatches=32,
    ),
    "hopper": Workload(
        "sac", "gymnasium/Hopper-v5", _BASELINES, (500, 500), (500, 500), **_ALONE,
        hidden=(256, 256), batch_size=256, warm_up=100,
    ),
    "dyna_q-50": Workload(
        "dyna_q", "DynaMaze-textbook", _NUMPY, (1000, 1000), (500, 500),
        planning_steps=50, **_SWEEP,
    ),
    "dyna_q-5": Workload(
        "dyna_q", "DynaMaze-textbook", _NUMPY, (3000, 3000), (2000, 2000),
        planning_steps=5, **_SWEEP,
    ),
    "q_learning": Workload(
        "q_learning", "DynaMaze-textbook", _NUMPY, (8000, 8000), (5000, 5000), **_SWEEP,
    ),
    "sarsa": Workload(
        "sarsa", "MountainCar-v0", _NUMPY, (4000, 4000), (4000, 4000), **_SWEEP,
    ),
}
# fmt: on
