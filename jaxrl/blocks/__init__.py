"""Building blocks that know nothing of algorithms or environments."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["replay"])
