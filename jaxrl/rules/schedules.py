"""Values that change over training."""

from typing import Any

import jax
import jax.numpy as jnp


def linear(start: Any, end: Any, duration: Any, step: Any) -> jax.Array:
    """From `start` at step 0 to `end` at `duration`, then constant. Any of them may be traced."""
    progress = step / jnp.maximum(duration, 1)
    return jnp.where(step >= duration, end, start + (end - start) * progress)
