"""SBX, which is Stable-Baselines3 with its updates in JAX."""

from typing import Any

import flax.linen as nn
import sbx
from contenders import workloads as w
from contenders.stable_baselines3 import NOTES, make_model, timed
from contenders.timing import Counts, Prepared, adam_counts

__all__ = ["NOTES", "prepare"]


def _counts(model: Any) -> Counts:
    parts = vars(model) | vars(model.policy)
    return adam_counts(
        [
            x.opt_state
            for name, x in parts.items()
            if name.endswith("_state") and hasattr(x, "opt_state")
        ]
    )


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    model = make_model(sbx, nn.relu, work)
    owners = model, model.policy
    first = [
        {name: x for name, x in vars(one).items() if name.endswith("_state")} for one in owners
    ]

    def run() -> tuple[float, Counts]:
        for owner, states in zip(owners, first, strict=True):  # a new model would compile again
            vars(owner).update(states)
        return timed(model, steps, _counts)

    return Prepared(0.0, run)
