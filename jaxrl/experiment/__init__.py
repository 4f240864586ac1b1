"""The host side of training: sweeps, devices, run folders, results and plots."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["stats"])
