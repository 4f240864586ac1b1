"""Minibatch orders are permutations, and as good as uniform ones."""

import jax
import numpy as np
import pytest
from probes import key
from scipy.stats import chisquare

from jaxrl.algorithms.parts.minibatches import shuffles


def drawn(rows, count):
    return np.asarray(jax.jit(shuffles, static_argnums=(1, 2))(key(), rows, count))


@pytest.mark.parametrize("count", [1, 2, 97, 4_096])
def test_every_position_appears_once(count):
    assert (np.sort(drawn(5, count)) == np.arange(count)).all()


@pytest.mark.parametrize(("count", "orders"), [(4, 24), (5, 120)])
def test_every_order_of_a_few_is_as_likely(count, orders):
    _, seen = np.unique(drawn(30_000, count), axis=0, return_counts=True)
    assert len(seen) == orders
    assert chisquare(seen).pvalue > 0.01


def test_neighbours_land_anywhere_relative_to_each_other():
    orders = drawn(4_000, 512)
    for gap in 1, 4, 256:
        distances = (orders[:, gap:] - orders[:, :-gap])[:, ::37] % 512
        assert chisquare(np.bincount(distances.ravel())[1:]).pvalue > 0.001
    # A minibatch of 128 takes a hypergeometric share of the rollout's first quarter.
    taken = (orders[:, :128] < 128).sum(1)
    assert taken.mean() == pytest.approx(32, abs=0.2)
    assert taken.var() == pytest.approx(128 * 0.25 * 0.75 * 384 / 511, rel=0.07)


def test_64_bit_mode_shuffles_too():
    with jax.enable_x64():
        _, seen = np.unique(drawn(3_000, 4), axis=0, return_counts=True)
    assert len(seen) == 24
    assert chisquare(seen).pvalue > 0.01
