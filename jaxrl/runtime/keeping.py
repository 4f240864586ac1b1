"""The evaluated agents that a wave keeps beside its last."""

from typing import Any

import jax
import numpy as np

from jaxrl.storage.snapshot import BEST, Kept


def offered(kept: Kept, which: str, step: int, agents: Any, returns: np.ndarray) -> Kept:
    """`kept` after an evaluation at a step. Of equally good agents the later one is the best."""
    if which == "all":
        return kept._replace(agents={**kept.agents, str(step): agents})
    returns = np.where(np.isnan(returns), -np.inf, returns)
    new = agents, {"kept_step": np.full(len(returns), step), "chosen_by": returns}
    if BEST in kept.agents:
        old = kept.agents[BEST], {name: kept.best[name] for name in new[1]}
        better = returns >= kept.best["chosen_by"]
        new = jax.tree.map(lambda x, y: np.where(better, x.T, y.T).T, new, old)
    return Kept({BEST: new[0]}, new[1])
