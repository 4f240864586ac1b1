"""Settings for the whole test process. They must be in place before JAX starts a backend."""

import atexit
import os
import shutil
import tempfile

import jax
from hypothesis import settings

# Tests that start a second process must be able to share a GPU with it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="jaxrl-test-cache-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)

if jax.default_backend() != "cpu":  # the tolerances are too tight for TF32
    jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
