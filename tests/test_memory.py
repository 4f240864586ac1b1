"""Recurrent networks: the cells, the sequences that they learn from, and the three levels."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from by_hand import LINEAR, random_batch, random_state
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_probes import CUE
from probes import assert_close, assert_same, key

import jaxrl
from jaxrl import (
    MLP,
    Box,
    Discrete,
    InputError,
    Memory,
    Recurrent,
    Spec,
    a2c,
    dqn,
    ppo,
    pqn,
    replay,
)
from jaxrl.algorithms.parts.minibatches import run_epochs
from jaxrl.core.memory import Seen
from jaxrl.loops.actor import Actor
from jaxrl.networks import cells, notation
from jaxrl.xla.platforms import tracing_for

SPEC = Spec(Box(-9, 9, (2,)), Discrete(2))
SMALL = Recurrent(MLP(()), 3, previous_action=True, previous_reward=True)
TIME, ENVS = 6, 2


class Total(nn.RNNCellBase):
    """Its output is 1 plus the sum of the episode's inputs, so that values are known by hand."""

    def __call__(self, carry, x):
        return {"sum": carry["sum"] + x}, carry["sum"] + x

    def initialize_carry(self, key, shape):
        return {"sum": jnp.ones(shape)}


TOTAL = Recurrent(MLP(()), cell=Total())


def steps(time=TIME):
    """Random steps, in which episodes end both ways, with the memory of a `Total` cell."""
    batch = random_batch(SPEC, time, ENVS)
    done = np.zeros((time, ENVS), bool)
    terminated, truncated = done.copy(), done.copy()
    terminated[2, 0] = truncated[3, 1] = True
    fresh = np.roll(terminated | truncated, 1, 0)
    before, total = [], np.full((ENVS, 2), 5.0, np.float32)
    for obs, is_fresh in zip(batch.obs, fresh, strict=True):
        before.append(total)
        total = np.where(is_fresh[:, None], 1, total) + obs
    after = np.stack([*before[1:], total])
    memory = Memory(((np.stack(before),),) * 2, batch.action, batch.reward, fresh)
    return batch.replace(terminated=terminated, truncated=truncated, memory=memory), after


def head(params, x, name="out"):
    return x @ params["params"][name]["kernel"] + params["params"][name]["bias"]


def by_hand(name, weights, hidden, x):
    """One step of a cell, from its paper's equations and the documented first biases."""
    sigmoid, h = lambda x: 1 / (1 + jnp.exp(-x)), hidden[0]
    bias = np.log([1 / 5, 1, 5])  # the odds of 1/6, 3/6 and 5/6
    u = (x @ weights["input"]["kernel"] + weights["input"]["bias"]).reshape(len(x), -1, 3)
    if name == "mingru":
        keep = sigmoid(u[:, 0] + bias)
        return (keep * h + (1 - keep) * u[:, 1],)
    v = (h @ weights["recurrent"]).reshape(u.shape)
    keep, s = sigmoid(u[:, 0] + v[:, 0] + bias), u + v
    if name == "gru":
        return (keep * h + (1 - keep) * jnp.tanh(u[:, 2] + sigmoid(s[:, 1]) * v[:, 2]),)
    cell = keep * hidden[1] + sigmoid(s[:, 1] - bias) * jnp.tanh(s[:, 2])
    return sigmoid(s[:, 3]) * jnp.tanh(cell), cell


@pytest.mark.parametrize(
    ("name", "platform"),
    [("gru", "cpu"), ("lstm", "cpu"), ("mingru", "cpu"), ("mingru", "accelerator")],
)
def test_a_sequence_and_its_gradients_equal_stepping_by_hand(name, platform):
    rng, cell = np.random.default_rng(0), cells.CELLS[name](3)
    x, fresh = np.float32(rng.normal(size=(7, 2, 5))), np.arange(14).reshape(7, 2) % 5 == 1
    start = tuple(np.float32(rng.normal(size=(1 + (name == "lstm"), 2, 3))))
    shapes = jax.eval_shape(cell.init, key(), start, x, fresh)["params"]
    weights = jax.tree.map(lambda w: np.float32(rng.normal(0, 0.5, w.shape)), shapes)

    def ours(weights, hidden, x):
        with tracing_for(platform):
            return cell.apply({"params": weights}, hidden, x, fresh)[1]

    def stepping(weights, hidden, x):
        def step(hidden, now):
            hidden = by_hand(name, weights, [h * ~now[1][:, None] for h in hidden], now[0])
            return hidden, hidden[0]

        return jax.lax.scan(step, hidden, (x, fresh))[1]

    def with_slopes(function):
        loss = jax.grad(lambda *inputs: jnp.sin(function(*inputs)).sum(), (0, 1, 2))
        return jax.jit(lambda *inputs: (function(*inputs), loss(*inputs)))(weights, start, x)

    assert_close(with_slopes(ours), with_slopes(stepping))


@pytest.mark.parametrize("cell", ["gru", "lstm", "mingru", nn.GRUCell(3)], ids=str)
def test_no_memory_or_gradient_crosses_the_end_of_an_episode(cell):
    config = pqn.Config(network=Recurrent(MLP(()), 3, cell, None, True, True))
    state, batch = random_state(pqn, SPEC, config), steps()[0]

    def last_value(obs, reward):
        memory = batch.memory.replace(hidden=None, reward=reward)
        seen = jax.tree.map(lambda x: x[:, 0], Seen(obs, memory, TIME))
        return pqn.value(state, seen, config)[-1]

    by_obs, by_reward = jax.jit(jax.grad(last_value, (0, 1)))(batch.obs, batch.reward)
    earlier = np.arange(TIME)[:, None, None] < 3
    value = jax.jit(last_value)
    assert value(batch.obs + earlier, batch.reward) == value(batch.obs, batch.reward)
    assert (by_obs[:, 0] != 0).any(1).tolist() == [False] * 3 + [True] * 3
    assert (by_reward[:, 0] != 0).tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize(
    "changes",
    [
        {"minibatches": 6, "critic_network": Recurrent(MLP(()), 2, "lstm"), "normalize_obs": True},
        {"minibatches": 1, "shared_torso": True},
    ],
    ids=["cut", "whole"],
)
@pytest.mark.long
def test_replaying_a_rollout_gives_the_log_probabilities_that_acted(changes):
    config = ppo.Config(network=SMALL, num_envs=2, rollout_length=12, learning_rate=0, **changes)
    run = jaxrl.make_train(CUE.pair(max_steps_in_episode=4), config, 24)
    fresh = jax.jit(lambda: ppo.init(key(), run.setup.task.spec, config))()
    state = fresh.replace(
        policy=random_state(ppo, fresh.spec, config).policy._replace(
            opt_state=fresh.policy.opt_state
        )
    )

    def loss(params, spec, samples, config):
        log_prob = ppo.outputs(params, spec, samples.inputs, config)[0].log_prob(samples.action)
        return 0.0, {
            "gap": abs(log_prob - samples.extras["log_prob"]).max(),
            "spread": log_prob.std(),
        }

    @jax.jit
    def replayed(state):
        actor = Actor(run.setup, state)
        keys = jax.random.split(jax.random.key(0), 15)
        _, rollout = jax.lax.scan(
            lambda envs, k: actor.step(k, envs, 0)[:2], actor.reset(key(), 2), keys
        )
        rollout = jax.tree.map(lambda x: x[3:], rollout)  # so that it starts within an episode
        return rollout, ppo.update(key(), state, rollout, config, loss=loss)[1]

    rollout, metrics = replayed(state)
    assert rollout.truncated.any() and rollout.terminated.any()
    assert (rollout.memory.fresh[1:] == rollout.done[:-1]).all()
    assert_same(rollout.memory.action[1:], rollout.action[:-1])
    assert metrics["gap"] < 1e-5 and metrics["spread"] > 0.01


@pytest.mark.parametrize(("minibatches", "length"), [(2, 6), (8, 3), (3, 2)])
def test_minibatches_hold_every_step_once_and_in_order(minibatches, length):
    config = ppo.Config(num_envs=4, rollout_length=6, epochs=1, minibatches=minibatches)

    def learn(visits, seen):
        rows = seen.obs.reshape(seen.length, -1)
        assert seen.length == length
        return visits.at[seen.obs].add((jnp.diff(rows, axis=0) == 4).all()), 0.0

    samples = Seen(np.arange(24), Memory(None, None, None, None), 6)
    assert (
        jax.jit(lambda: run_epochs(key(), learn, jnp.zeros(24), samples, config)[0])() == 1
    ).all()


def test_a_time_limit_bootstraps_from_the_memory_that_saw_the_episode():
    config, (batch, after) = a2c.Config(**LINEAR | {"network": TOTAL}, gae_lambda=0), steps()
    state = random_state(a2c, SPEC, config)
    samples, _ = jax.jit(a2c.prepare)(state, batch, config)
    value, next_value = (
        head(state.critic.params, x)[..., 0] for x in (after, after + batch.next_obs)
    )
    target = batch.reward + 0.9 * ~batch.terminated * next_value
    assert_close((samples.target, samples.advantage), (target.ravel(), (target - value).ravel()))


def test_pqn_targets_come_from_the_same_memory():
    config = pqn.Config(**LINEAR | {"network": TOTAL}, td_lambda=0, epochs=1, minibatches=1)
    state, (batch, after) = random_state(pqn, SPEC, config), steps()
    q, next_q = (head(state.q.params, x) for x in (after, after + batch.next_obs))
    target = batch.reward + 0.9 * ~batch.terminated * next_q.max(-1)
    error = target - np.take_along_axis(q, batch.action[..., None], -1)[..., 0]
    assert_close(jax.jit(pqn.update)(key(), state, batch, config)[1].loss, np.mean(error**2) / 2)


def test_dqn_refreshes_stored_memory_and_sums_n_steps():
    config = dqn.Config(**LINEAR | {"network": TOTAL}, burn_in=2, n_step=2, target="max")
    state, (batch, after) = random_state(dqn, SPEC, config), steps(7)
    stale = batch.memory.hidden[0][0].copy()
    stale[1:] = 99  # only the first row's may be read
    batch = batch.replace(memory=batch.memory.replace(hidden=((stale,),)))
    expected = np.zeros((4, ENVS))
    for row, env in np.ndindex(expected.shape):
        first = last = row + 2
        target = batch.reward[first, env]
        if not batch.done[first, env]:
            last += 1
            target += 0.9 * batch.reward[last, env]
        next_q = head(state.target_params[0], (after + batch.next_obs)[last, env], "q")
        target += 0.9 ** (last - first + 1) * ~batch.terminated[last, env] * next_q.max()
        expected[row, env] = (
            target - head(state.params[0], after[first, env], "q")[batch.action[first, env]]
        )

    def loss(obs):
        metrics = dqn.update(key(), state, batch.replace(obs=obs), config)[1]
        return metrics.q_value, metrics.td_error

    slope, errors = jax.jit(jax.grad(loss, has_aux=True))(batch.obs)
    assert_close(errors, expected.ravel())
    assert not slope[:2].any() and slope[2:6].all()  # none through the burn-in


@functools.cache
def ring_after(count):
    ring = replay.init(SPEC, 8 * ENVS, ENVS)
    batch = random_batch(SPEC, ENVS)
    for time in range(count):
        ring = jax.jit(replay.add)(ring, batch.replace(reward=np.float32([time, time + 100])))
    return ring


@settings(max_examples=15)
@given(st.integers(3, 20))
def test_no_sequence_spans_the_newest_row(count):
    ring, oldest = ring_after(count), max(0, count - 8)
    drawn = jax.jit(replay.sample_sequences, static_argnums=(2, 3))(key(), ring, 400, 3).reward
    taken = jax.jit(replay.take_sequences, static_argnums=2)(
        ring, np.arange(16) % ring.size, 3
    ).reward
    starts = {time + offset for time in range(oldest, count - 2) for offset in (0, 100)}
    for times in (drawn, taken):
        assert (np.diff(times, axis=0) == 1).all()
        assert set(times[0].tolist()) == starts


def test_a_sequences_priority_is_mostly_its_largest_error():
    assert_close(replay.sequence_errors(np.float32([1, 0, -3, 2]), 2), np.float32([2.9, 1.9]))


def values_of(algorithm, result, cue):
    """At the cue, a step later, and when asked after that."""
    state, config = result.state(), result.config()

    def step(memory, obs):
        values = algorithm.q_values if algorithm is not ppo else ppo.value
        one = jaxrl.Transition(
            obs, np.int32([0]), np.zeros(1), obs, *np.zeros((2, 1), bool), memory=memory
        )
        return algorithm.remember(state, one, config), values(state, memory.seeing(obs), config)[0]

    shown = np.float32([[[2 * cue - 1, 0]], [[0, 0]], [[0, 1]]])
    return jax.lax.scan(step, algorithm.first_memory(state, config, 1), shown)[1]


CUED = {"network": Recurrent(MLP(()), 16, then=MLP((16,))), "gamma": 0.8, "learning_rate": 0.01}
CUED |= {"decay_steps": 40_000, "num_envs": 16}
AT_CUE, AFTER_A_STEP = np.mean(0.8 ** np.arange(1, 5)), np.mean(0.8 ** np.arange(1, 4))


@pytest.mark.parametrize(
    ("algorithm", "own"),
    [
        (pqn, {"td_lambda": 0, "epsilon_end": 1}),
        (
            dqn,
            {
                "sequence_length": 6,
                "burn_in": 2,
                "batch_size": 16,
                "replay_ratio": 1 / 16,
                "loss": "mse",
                "target_period": 20,
                "epsilon_end": 1,
            },
        ),
    ],
    ids=["pqn", "dqn"],
)
@pytest.mark.long
def test_q_values_on_a_cue_with_a_random_delay(algorithm, own):
    result = jaxrl.train(CUE.pair(), algorithm.Config(**CUED, **own), 40_000, progress=False)
    assert result.scores()[0] == 1
    expected = np.array([[AT_CUE] * 2, [AFTER_A_STEP] * 2, [0, 1]])
    assert_close(values_of(algorithm, result, 1), expected, 0.04)


@pytest.mark.long
def test_memory_goes_through_resume_evaluation_and_export(tmp_path):
    network = Recurrent(MLP(()), 16, "lstm", MLP((16,)), True, True)
    config = ppo.Config(**CUED | {"network": network}, rollout_length=25)
    train = functools.partial(jaxrl.train, CUE.pair(), config, progress=False, log_every=4_000)
    whole = train(40_000)
    assert whole.scores()[0] > 0.95
    assert_close(values_of(ppo, whole, 0), np.array([AT_CUE, AFTER_A_STEP, 1]), 0.04)
    train(4_000, out=tmp_path)
    resumed = jaxrl.resume(tmp_path, 40_000, env=CUE.pair(), progress=False)
    assert_same(resumed.state(), whole.state())

    memory, obs = resumed.first_memory(), np.zeros(2, np.float32)
    traced = jax.export.export(jax.jit(resumed.policy(greedy=True)))(key(), obs, memory, 0.0)
    policy = jax.export.deserialize(traced.serialize()).call
    for cue in (0, 1):
        memory = resumed.first_memory()
        for obs in np.float32([[2 * cue - 1, 0], [0, 0], [0, 0], [0, 1]]):
            action, memory = policy(key(), obs, memory, 0.0)
        assert action == cue
    with pytest.raises(InputError, match="also takes the reward"):
        resumed.policy()(key(), obs, memory)


@pytest.mark.long
def test_dqns_other_options_combine_with_memory():
    options = {"dueling": True, "noisy": True, "prioritized": True, "head": "c51", "atoms": 11}
    options |= {"target": "two_estimators", "n_step": 2, "normalize_obs": True}
    config = dqn.Config(
        **CUED,
        **options,
        sequence_length=4,
        burn_in=2,
        batch_size=8,
        learning_starts=0,
        replay_ratio=1 / 16,
    )
    assert jaxrl.train(CUE.pair(), config, 12_000, progress=False).scores()[0] == 1


@pytest.mark.parametrize(
    "name",
    [
        "sac",
        "td3",
        "dyna",
        "reinforce",
        "q_actor_critic",
        "cem",
        "sarsa",
        "q_learning",
        "prediction",
    ],
)
def test_other_algorithms_refuse_memory(name):
    with pytest.raises(InputError, match="ppo, a2c, pqn and dqn"):
        getattr(jaxrl, name).Config(network=Recurrent())


def test_misuse_is_named():
    config = a2c.Config(network=SMALL)
    state, batch = random_state(a2c, SPEC, config), random_batch(SPEC, TIME, ENVS)
    for message, call in {
        "memory.seeing": lambda: a2c.act(key(), state, batch.obs[0], config),
        "each step's memory": lambda: a2c.update(key(), state, batch, config),
        "Unknown cell": lambda: Recurrent(cell="rnn"),
        "Recurrent's torso": lambda: Recurrent(Recurrent()),
        "cannot hold a sequence's 24": lambda: dqn.Config(network=SMALL, buffer_size=100),
        "does not hold 4": lambda: replay.sample_sequences(key(), ring_after(3), 1, 4),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_a_recurrent_network_can_be_typed():
    typed = 'Recurrent(MLP((8,), "tanh"), 4, cell=lstm, then=MLP, previous_action=true)'
    network = Recurrent(MLP((8,), "tanh"), 4, "lstm", MLP(), True)
    assert notation.read({"network": typed})["network"] == network
    assert notation.read({"network": notation.write(network)})["network"] == network
    assert notation.write(TOTAL).startswith(notation.CUSTOM)


def test_tasks_without_velocities_show_the_rest():
    for name, kept in {"CartPole": [0, 2], "Pendulum": [0, 1], "Acrobot": [0, 1, 2, 3]}.items():
        tasks = [jaxrl.make_train(f"{name}{x}-v1", "ppo").setup.task for x in ("", "NoVel")]
        action = jaxrl.core.spaces.zeros(tasks[0].spec.action, 1)
        whole, part = jax.jit(
            lambda tasks=tasks, action=action: [
                x.step(key(), x.reset(key(), 1), action)[1] for x in tasks
            ]
        )()
        assert_close((part.obs, part.next_obs), (whole.obs[:, kept], whole.next_obs[:, kept]))
        assert tasks[1].name == f"{name}NoVel-v1"
