"""jaxrl's `make_train`, under one plain `jax.jit` and `vmap`, with the keys that peers get."""

from contenders.jaxrl_train import count, make_config
from contenders.timing import Prepared, vmapped
from contenders.workloads import Workload

import jaxrl

NOTES: dict[str, str] = {}


def prepare(work: Workload, steps: int, seeds: int) -> Prepared:
    run = jaxrl.make_train(work.env, make_config(work), steps)
    return vmapped(lambda key: run(key)[0], seeds, count, threads=False)
