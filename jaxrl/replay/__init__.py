"""A replay ring: a pytree, and pure functions to fill and sample it.

The ring has a column for each parallel environment and a row for each step, so that consecutive
rows of a column form n-step windows.
"""

from jaxrl.replay.ring import (
    Ring,
    add,
    extend,
    init,
    sample,
    sample_by_priority,
    set_priorities,
    take,
)
from jaxrl.replay.sequences import sample_sequences, sequence_errors, take_sequences

__all__ = [
    "Ring",
    "add",
    "extend",
    "init",
    "sample",
    "sample_by_priority",
    "sample_sequences",
    "sequence_errors",
    "set_priorities",
    "take",
    "take_sequences",
]
