"""Ideas for speeding up a GPU. Each changes one thing about `jaxrl.train`, before JAX starts.

A variant that wins belongs among the defaults.
"""

import functools
import importlib
import os
from typing import Any

COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"
GRAPHS = f"--xla_gpu_enable_command_buffer={COMMANDS}"


def flags(*added: str) -> None:
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *added]).strip()


def constant(module: str, name: str, value: Any) -> None:
    imported = importlib.import_module(f"jaxrl.{module}")
    getattr(imported, name)  # a renamed constant must not pass for a variant
    setattr(imported, name, value)


VARIANTS = {
    "loops in CUDA graphs": functools.partial(flags, GRAPHS),
    "unrolled graphs": functools.partial(flags, GRAPHS, "--xla_gpu_command_buffer_unroll_loops"),
    "no Triton products": functools.partial(flags, "--xla_gpu_enable_triton_gemm=false"),
    "blocks of 64": functools.partial(constant, "xla.control", "BLOCK", 64),
    "an unpacked carry": functools.partial(constant, "xla.staging", "PACKED_SIZE", 0),
    "narrow layers as products": functools.partial(constant, "xla.products", "NARROW", 0),
    "convolutions as products": functools.partial(constant, "xla.products", "SUMMED", 0),
}
