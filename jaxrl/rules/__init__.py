"""The maths of the algorithms, on plain arrays. Where there is an axis of time, it leads.

A `discount` is `gamma`, or 0 where the episode terminated. `Transition.discount` gives it.
"""

from jaxrl.rules.distributions import Categorical, Gaussian, Independent, tanh_log_slope
from jaxrl.rules.exploration import epsilon_greedy, epsilon_greedy_value
from jaxrl.rules.policies import approximate_kl, clipped_surrogate, standardized_advantages
from jaxrl.rules.returns import discounted_returns, lambda_returns, n_step_returns
from jaxrl.rules.values import (
    categorical_projection,
    double_q_value,
    explained_variance,
    quantile_loss,
    td_target,
    value_of,
)

__all__ = [
    "Categorical",
    "Gaussian",
    "Independent",
    "approximate_kl",
    "categorical_projection",
    "clipped_surrogate",
    "discounted_returns",
    "double_q_value",
    "epsilon_greedy",
    "epsilon_greedy_value",
    "explained_variance",
    "lambda_returns",
    "n_step_returns",
    "quantile_loss",
    "standardized_advantages",
    "tanh_log_slope",
    "td_target",
    "value_of",
]
