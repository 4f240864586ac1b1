"""The public maths: its examples run, and shapes that would broadcast are refused."""

import doctest
import sys

import jax.numpy as jnp
import pytest

from jaxrl import rules

ROW, COLUMN = jnp.ones(3), jnp.ones((3, 1))


@pytest.mark.parametrize("name", rules.__all__)
def test_its_example_runs(name):
    rule = getattr(rules, name)
    names = dict(vars(sys.modules[rule.__module__]))
    example = doctest.DocTestParser().get_doctest(rule.__doc__, names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert (failed, tried > 0) == (0, True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: rules.td_target(ROW, ROW, COLUMN),
        lambda: rules.td_target(COLUMN, ROW, ROW),
        lambda: rules.value_of(jnp.ones((3, 2)), jnp.int32(COLUMN)),
        lambda: rules.discounted_returns(jnp.ones((3, 3)), ROW),
        lambda: rules.lambda_returns(ROW, ROW, COLUMN, ROW > 0, 0.5),
        lambda: rules.clipped_surrogate(ROW, COLUMN, 0.2),
        lambda: rules.explained_variance(ROW, COLUMN),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call):
    with pytest.raises(AssertionError, match="Chex"):
        call()
