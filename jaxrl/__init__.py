"""Reinforcement learning as pure JAX functions, fused into compiled loops."""

import lazy_loader

# Names load on first use, so that importing jaxrl is instant. __init__.pyi lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
