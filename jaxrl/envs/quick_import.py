"""gymnax, without the plotting libraries that take most of a second of its import."""

import importlib
import sys
import types
from typing import Any

ONLY_FOR_DRAWING = ("matplotlib.pyplot", "seaborn")


class _Later(types.ModuleType):
    """Stands for a module, and imports it on first use."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # the import system asks for these
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


def import_gymnax() -> None:
    """Only gymnax keeps the stand-ins. Any other importer gets the real modules."""
    absent = [name for name in ONLY_FOR_DRAWING if name not in sys.modules]
    sys.modules.update({name: _Later(name) for name in absent})
    try:
        importlib.import_module("gymnax")
    finally:
        for name in absent:
            del sys.modules[name]
