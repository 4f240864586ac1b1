"""Each loop compiles for an H100, within its kernel budget, with no wait and no copied ring.

These need the `cuda` extra, but no card. Run them alone: pytest tests/h100
"""

import h100
import jax
import jax.numpy as jnp
import kernels
import pytest

import jaxrl
from jaxrl.experiment.planning import make_plan
from jaxrl.runtime import programs
from jaxrl.xla.control import BLOCK
from jaxrl.xla.spreading import AXIS

SEEDS = 128


def through_train(env, config, seeds=SEEDS):
    """The cost of an iteration of `train`'s programs, and the bytes of its largest ring array."""
    plan = make_plan(env, config, seeds)
    setup, shape = plan.setups[0], plan.shape(plan.setups[0])
    compiled = programs.compiled(setup, shape, seeds, h100.card())
    block = max(h100.cost(compiled.advance).open_loops, key=lambda loop: loop.kernels)
    (playing,) = h100.cost(compiled.score).open_loops
    assert playing.waits == 0
    ring = programs.layout(setup, shape)[0].memory
    return block.per(BLOCK), seeds * max(map(programs.nbytes, jax.tree.leaves(ring)), default=0)


@pytest.mark.parametrize(("name", "budget"), [("cartpole", 36), ("minatar", 60)])
def test_a_workload_under_a_users_vmap(name, budget):
    cost = kernels.of_workload(name, SEEDS)
    assert (cost.kernels <= budget, cost.waits) == (True, 0), cost


def test_many_seeds_move_no_more_than_an_untuned_dqn():
    ours, untuned = (kernels.of_workload("cartpole", 2_048, ours) for ours in (True, False))
    assert ours.moved <= untuned.moved


@pytest.mark.parametrize(
    ("env", "algorithm", "seeds", "budget"),
    [
        ("CartPole-v1", "dqn", 32, 75),  # the main job
        ("CartPole-v1", "ppo", SEEDS, 1_500),
        ("Pendulum-v1", "sac", SEEDS, 75),
    ],
)
def test_a_preset_through_train(env, algorithm, seeds, budget):
    cost, ring = through_train(env, algorithm, seeds)
    assert (cost.kernels <= budget, cost.waits) == (True, 0), cost
    assert cost.largest < ring or not ring


def test_priorities_and_a_loop_in_the_environment_bring_no_wait_and_no_copy():
    config = jaxrl.dqn.Config(
        network=jaxrl.MLP(()), num_envs=1, replay_ratio=1, prioritized=True, buffer_size=10**6
    )
    cost = kernels.of_jaxrl("Asterix-MinAtar", config, 4)
    assert cost.waits == 0
    assert cost.largest_in_loop < 4 * 10**6 * 4  # the priorities, which are its smallest array


def test_episodes_wait_once_in_a_block():
    cost = kernels.of_preset("reinforce", SEEDS)
    assert (cost.kernels <= 20, cost.waits) == (True, 1 / BLOCK), cost


def test_the_counts_see_kernels_waits_and_copies():
    def swapping(key):
        def step(i, pair):
            first = jax.lax.cond(i % 3 == 0, jnp.sort, jnp.cumsum, pair[0][:9])
            return pair[1].at[:9].set(first), pair[0]

        return jax.lax.fori_loop(0, 1_000, step, tuple(jax.random.normal(key, (2, 10**5))))

    cost = h100.cost(h100.over_seeds(swapping, 2))
    assert cost.kernels > 2_000
    assert cost.waits == 1_000
    assert cost.largest_in_loop >= 2 * (2 * 10**5 * 4)  # read, and written


def test_memory_brings_no_wait():
    config = jaxrl.ppo.Config(network=jaxrl.Recurrent(jaxrl.MLP(())), epochs=1)
    assert kernels.of_jaxrl("CartPoleNoVel-v1", config, SEEDS).waits == 0


@pytest.mark.parametrize(
    "config",
    [
        jaxrl.ppo.Config(num_envs=4_096, rollout_length=16, network=jaxrl.MLP((256, 256))),
        jaxrl.dqn.Config(
            num_envs=1_024,
            replay_ratio=2**-10,
            batch_size=4_096,
            buffer_size=2**24,
            learning_starts=2**15,
        ),
    ],
    ids=["rollouts", "replay"],
)
def test_eight_cards_share_a_runs_memory_and_exchange_little(config):
    plan, mesh = (
        make_plan("CartPole-v1", config, steps=10**6, eval_episodes=0),
        jax.sharding.Mesh(h100.cards(8), (AXIS,)),
    )
    setup, shape = plan.setups[0], plan.shape(plan.setups[0])
    spread = programs.compiled(setup, shape, 1, mesh)
    assert spread.peak_bytes() < 2**27  # on one card they take 3 and 6 times that
    exchanged = h100.collectives(spread.advance)
    carry = programs.layout(setup, shape)[0]
    assert any(
        size >= programs.nbytes(carry.state) / 8 for kind, size in exchanged if kind == "all-reduce"
    )
    assert max(size for _, size in exchanged) < 2**23  # the ring has 100 times that
