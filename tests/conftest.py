"""Settings for the whole test process. They must be in place before JAX starts a backend."""

import atexit
import gc
import os
import shutil
import tempfile

import jax
import pytest
from hypothesis import settings

# Tests that start a second process must be able to share a GPU with it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="jaxrl-test-cache-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)

# JAX keeps millions of objects, and searching them at the usual rate takes a tenth of the time.
gc.set_threshold(200_000)

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True, scope="session")
def exact_products():
    """The tolerances are too tight for TF32. Asking any sooner would start the back end."""
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")
