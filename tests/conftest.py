"""Settings for the whole test process. They must be in place before JAX starts a backend."""

import atexit
import os
import shutil
import tempfile

import jax
from hypothesis import settings

# Compiling, not running, is what the suite spends its time on. Other back ends ignore this flag.
os.environ["XLA_FLAGS"] = (
    "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE " + os.environ.get("XLA_FLAGS", "")
).strip()
# Tests that start a second process must be able to share a GPU with it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="jaxrl-test-cache-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)

jax.config.update("jax_default_matmul_precision", "highest")  # GPUs default to TF32

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
