"""One run's iteration at many sizes: through `train`, `jaxrl.jit` and plain `jax.jit`.

    python benchmarks/sizes.py             # every row, to results/sizes.json
    python benchmarks/sizes.py Atari       # the rows whose names contain this

The three take turns, so that a drift in the machine's speed touches them alike.
"""

import functools
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import numpy as np
import peers
from contenders.recording import record

import jaxrl
from jaxrl import MLP, dqn, ppo, sac
from jaxrl.bench.measure import planned, steady_speed
from jaxrl.bench.workloads import WORKLOADS, Workload

REPEATS = 5
CARTPOLE, ATARI = WORKLOADS["cartpole"], WORKLOADS["atari"]
LAYERS = (32, 8, 4), (64, 4, 2), (64, 3, 1)  # Atari's channels, kernels and strides


class FlaxConvolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        for channels, size, stride in LAYERS:
            x = nn.relu(nn.Conv(channels, (size, size), stride, "VALID")(x))
        return nn.relu(nn.Dense(512)(x.reshape(len(x), -1)))


class Masked(jaxrl.wrappers.Hide):
    """An action is illegal where its entry of the observation is negative."""

    def _shown(self, obs):
        return {"state": obs, "action_mask": obs[:3] >= 0}

    def observation_space(self, params):
        return None


def changed(work, iterations, **changes):
    return work._replace(config=work.config.replace(**changes), iterations=iterations)


def preset(algorithm, env, iterations, **changes):
    return Workload(env, jaxrl.preset(algorithm, env, **changes).config, iterations)


MASKED = jaxrl.make_env("Acrobot-v1", wrappers=[functools.partial(Masked, parts=[0])])
LSTM = jaxrl.Recurrent(MLP((96,)), 96, "lstm")
SIZES = {
    "DQN, 120x84": CARTPOLE,
    "DQN, 384x384": changed(CARTPOLE, 500, network=MLP((384, 384))),
    "DQN, 1536x1536": changed(CARTPOLE, 40, network=MLP((1536, 1536))),
    "DQN, batches of 2,048": changed(CARTPOLE, 400, batch_size=2_048),
    "DQN, 8,192 environments": changed(CARTPOLE.with_envs(8_192), 200, buffer_size=100_000),
    "DQN, 1,000,000 priorities": changed(CARTPOLE, 4_000, prioritized=True, buffer_size=10**6),
    "DQN, action masks": Workload(MASKED, dqn.Config(), 4_000),
    "DQN, Atari's network": changed(ATARI, 60, buffer_size=1_000),
    "DQN, Atari's network in flax": changed(
        ATARI, 60, buffer_size=1_000, network=FlaxConvolutions()
    ),
    "Rainbow, Asterix": preset("rainbow", "Asterix-MinAtar", 300),
    "PQN, SpaceInvaders": preset("pqn", "SpaceInvaders-MinAtar", 15),
    "PPO, 1,024 environments": Workload("Acrobot-v1", ppo.Config(num_envs=1_024), 3),
    "PPO, LSTM": Workload("AcrobotNoVel-v1", ppo.Config(network=LSTM), 20),
    "SAC, 320x320": Workload("Reacher-misc", sac.Config(network=MLP((320, 320))), 300),
}


def timed(function, calls):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return (time.perf_counter() - began) / calls


def pytorch_update(calls=30):
    """A timer of DQN's update alone with Atari's network, on a batch that is already floats."""
    if error := peers.install("stable_baselines3"):
        raise SystemExit(error)
    sys.path.append(str(peers.packages("stable_baselines3")))
    import torch

    def network():
        layers, inputs = [], 4
        for channels, size, stride in LAYERS:
            layers += [torch.nn.Conv2d(inputs, channels, size, stride), torch.nn.ReLU()]
            inputs = channels
        top = (
            torch.nn.Flatten(),
            torch.nn.Linear(3136, 512),
            torch.nn.ReLU(),
            torch.nn.Linear(512, 3),
        )
        return torch.nn.Sequential(*layers, *top)

    online, target = network(), network()
    adam = torch.optim.Adam(online.parameters(), 2.5e-4)
    (obs, next_obs), action = torch.rand(2, 32, 4, 84, 84), torch.randint(3, (32, 1))

    def updates():
        for _ in range(calls):
            with torch.no_grad():
                aim = 1 + 0.99 * target(next_obs).max(1).values
            adam.zero_grad()
            ((aim - online(obs).gather(1, action)[:, 0]) ** 2).mean().backward()
            adam.step()

    return functools.partial(timed, updates, calls)


def timers(work):
    """For each way to run the work, a function that gives the seconds of an iteration."""
    plan = planned(work, 1)
    run, count = jaxrl.make_train(work.env, work.config, plan.options.steps), work.iterations
    carry = jaxrl.jit(run.init)(jaxrl.seed_key(0))
    with ThreadPoolExecutor() as pool:
        programs = {
            name: pool.submit(jit(lambda x: run.advance(x, count)[1]).lower(carry).compile)
            for name, jit in {"jaxrl.jit": jaxrl.jit, "jax.jit": jax.jit}.items()
        }
        steady_speed(plan)
    return {
        "train": lambda: run.setup.pace.steps / steady_speed(plan)[0],
        **{
            k: functools.partial(timed, functools.partial(x.result(), carry), count)
            for k, x in programs.items()
        },
    }


if __name__ == "__main__":
    for name in (name for name in SIZES if all(word in name for word in sys.argv[1:])):
        ways = timers(SIZES[name])
        if name == "DQN, Atari's network":
            ways["PyTorch's update"] = pytorch_update()
        turns = np.array([[timer() for timer in ways.values()] for _ in range(1 + REPEATS)])
        micros = dict(zip(ways, np.round(1e6 * turns[1:].T, 1).tolist(), strict=True))
        medians = (f"{way} {statistics.median(x):,.0f} µs" for way, x in micros.items())
        print(f"{name}: {', '.join(medians)}", flush=True)
        record("sizes", {name: {"microseconds": micros}})
