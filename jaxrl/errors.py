"""The error that bad input raises."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something that the caller can put right. The message says what, and how."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, suggesting the nearest."""
    by_lowercase = {choice.lower(): choice for choice in known}
    typed = str(name).lower()
    swapped = [choice for choice in by_lowercase if sorted(choice) == sorted(typed)]
    nearest = swapped or difflib.get_close_matches(typed, by_lowercase, n=1)
    if nearest:
        return InputError(f"Unknown {kind} {name!r}. Did you mean {by_lowercase[nearest[0]]!r}?")
    return InputError(f"Unknown {kind} {name!r}. Choose from: {', '.join(by_lowercase.values())}.")


class StorageError(OSError):
    """A run folder cannot be written or read. The message says why, and what is still intact."""
