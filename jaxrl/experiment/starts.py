"""The agents that an experiment's runs start from, to fine-tune them."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl.analysis.result import Result
from jaxrl.core.spec import Spec
from jaxrl.errors import InputError
from jaxrl.runtime import programs
from jaxrl.runtime.plan import Plan
from jaxrl.storage import checkpoints
from jaxrl.storage.arrays import Arrays
from jaxrl.storage.snapshot import is_key


def starting_from(plan: Plan, source: Any) -> Plan:
    """A plan whose runs start from a `Result`'s agents, or from one state, once seen to fit."""
    if isinstance(source, Result):
        runs = source.runs["run"].tolist()
        if len(runs) > 1 and (missing := set(range(len(plan.members))) - set(runs)):
            raise InputError(
                f"Run i starts from run i, and start_from has no run {min(missing)}. Use at most "
                f"{len(runs)} runs, or start all from one, as start_from=result.state(0)."
            )
        used = runs[: len(plan.members)]
        starts, structures = (
            [*map(source.arrays, used)],
            [_saved_structure(source, run) for run in used],
        )
    else:
        starts, structures = [_arrays(source)], [_own_structure(source)]
    for member in plan.members:
        setup, index = plan.setups[member.setting], member.run % len(starts)
        for name, now in setup.config.structure():
            if (before := structures[index].get(name, now)) != now:
                raise InputError(f"start_from was trained with {name}={before}, not {now}.")
        like = programs.layout(setup, plan.shape(setup))[0].state
        checkpoints.fitted("start_from", starts[index], like)
    return dataclasses.replace(plan, starts=starts)


def _arrays(state: Any) -> Arrays:
    leaves = jax.tree.leaves(state)
    if not leaves or not all(isinstance(x, jax.Array | np.ndarray | np.generic) for x in leaves):
        raise InputError(
            f"start_from must be a result, a run folder or a state, not {type(state)}."
        )
    return checkpoints.named(
        jax.tree.map(lambda x: np.array(jax.random.key_data(x) if is_key(x) else x)[None], state)
    )


def _saved_structure(source: Result, run: int) -> dict[str, str]:
    label = next(label for label, rows in source.settings() if run in rows["run"].to_numpy())
    return {name: str(x) for name, x in (source.experiment["config"] | label).items()}


def _own_structure(state: Any) -> dict[str, str]:
    def has_spec(part: Any) -> bool:
        return isinstance(getattr(part, "spec", None), Spec)

    return next(
        (dict(x.spec.structure) for x in jax.tree.leaves(state, has_spec) if has_spec(x)), {}
    )
