"""Optuna's part in a study: which trials to try next, and which settings mattered.

A study's own record is all that is stored. Optuna is told it afresh each time, with a seed that
follows from its length. So a resumed study asks what an unbroken one would.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxrl.errors import InputError

FIRST_TRIALS = 8  # at random, before the model of good and bad ones takes over


def optuna() -> Any:
    """The module."""
    try:
        import optuna
    except ImportError:
        raise InputError('Tuning needs an extra: pip install ".[tune]"') from None
    return optuna


def ask(domains: dict[str, Any], trials: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """`count` points. A domain is `(low, high, log, is_count)`, or a count of choices."""
    with _told(domains, trials) as (study, distributions):
        return [study.ask(distributions).params for _ in range(count)]


def importances(domains: dict[str, Any], trials: list[dict[str, Any]]) -> dict[str, float]:
    """Each setting's share in making the best quarter of trials so (Watanabe et al., 2023)."""
    if len(trials) < FIRST_TRIALS or len({trial["score"] for trial in trials}) < 2:
        return {}
    with _told(domains, trials) as (study, _):
        judge = optuna().importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna().importance.get_param_importances(study, evaluator=judge)


@contextmanager
def _told(domains: dict[str, Any], trials: list[dict[str, Any]]) -> Iterator[Any]:
    library = optuna()
    kinds, verbosity = library.distributions, library.logging.get_verbosity()

    def distribution(domain: Any) -> Any:
        if isinstance(domain, int):
            return kinds.CategoricalDistribution(range(domain))
        low, high, log, is_count = domain
        if is_count:
            return kinds.IntDistribution(int(low), int(high), log=log)
        return kinds.FloatDistribution(low, high, log=log)

    distributions = {name: distribution(domain) for name, domain in domains.items()}
    ranks = sorted({trial["score"] for trial in trials})  # so that minus infinity is merely last
    library.logging.set_verbosity(library.logging.ERROR)
    try:
        with warnings.catch_warnings(
            action="ignore", category=library.exceptions.ExperimentalWarning
        ):
            options = {
                "constant_liar": True,
                "multivariate": True,
                "n_startup_trials": FIRST_TRIALS,
            }
            sampler = library.samplers.TPESampler(seed=len(trials), **options)
            study = library.create_study(direction="maximize", sampler=sampler)
            for trial in trials:
                told = {"params": trial["point"], "value": ranks.index(trial["score"])}
                study.add_trial(library.trial.create_trial(distributions=distributions, **told))
            yield study, distributions
    finally:
        library.logging.set_verbosity(verbosity)
