"""SBX, which is Stable-Baselines3 with its updates in JAX."""

from typing import Any

import flax.linen as nn
import sbx
from contenders import workloads as w
from contenders.stable_baselines3 import NOTES, prepared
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
    return prepared(sbx, nn.relu, _counts, work, steps)
