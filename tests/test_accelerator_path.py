"""The branches that only an accelerator takes compute the same, and never wait for the host."""

import contextlib
import re

import jax
import numpy as np
import pytest
from probes import assert_close, keys, only_on_cpu, short_or_long

import jaxrl
from jaxrl.loops.control import BLOCK
from jaxrl.loops.evaluation import evaluate

pytestmark = only_on_cpu
NETWORK = {"network": jaxrl.MLP((5,))}
REPLAY = {**NETWORK, "num_envs": 2, "replay_ratio": 0.5, "learning_starts": 4, "batch_size": 4}


@contextlib.contextmanager
def as_if_on_a_gpu():
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("env", "config", "iterations"),
    [
        ("Pendulum-v1", jaxrl.td3.Config(**REPLAY), BLOCK + 3),
        (short_or_long(), jaxrl.reinforce.Config(**NETWORK, num_envs=4, batch_episodes=4), 2),
        (short_or_long(), jaxrl.reinforce.Config(**NETWORK, num_envs=2, batch_episodes=5), 2),
    ],
)
def test_runs_and_evaluations_agree_with_the_cpus(env, config, iterations):
    run = jaxrl.make_train(env, config, 1_000)

    def outcome():
        def one(key, iterations):
            carry, metrics = run.advance(run.init(key), iterations)
            return carry.state, metrics, evaluate(key, run.setup, carry.state, 0, 3, 40, True)

        return jax.jit(jax.vmap(one, (0, None)))(keys(2), np.int32(iterations))

    with as_if_on_a_gpu():
        actual = outcome()
    assert_close(actual, outcome(), 1e-3)


def test_a_block_of_iterations_tests_no_condition():
    run = jaxrl.make_train("Pendulum-v1", jaxrl.td3.Config(**REPLAY), 1_000)
    with as_if_on_a_gpu():
        carry = jax.eval_shape(run.init, jaxrl.seed_key(0))
        text = str(jax.make_jaxpr(run.advance)(carry, np.int32(100)))
    assert not re.search(r"= cond\[", text)
    assert len(re.findall(r"= while\[", text)) == 2  # over whole blocks, and over what is left
    assert f"length={BLOCK}" in text
