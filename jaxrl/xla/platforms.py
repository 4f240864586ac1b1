"""Code that differs between a CPU and an accelerator, chosen by what is being compiled for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

_on_cpu = jax.make_user_context(None)  # part of the key of JAX's caches of traces


@contextlib.contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """Within this, `by_platform` traces only that platform's form."""
    products = contextlib.nullcontext() if platform == "cpu" else precise_products()
    with _on_cpu(platform == "cpu"), products:
        yield


def precise_products() -> Any:
    """A context in which products keep TF32's precision at least, unless the user chose another.

    A TPU's default, bfloat16, is coarser than the gaps between some action values.
    """
    return jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"] or "high")


def is_chosen() -> bool:
    """Whether only one platform's forms are being traced."""
    return _on_cpu.value is not None


def by_platform[T](cpu: Callable[[], T], accelerator: Callable[[], T]) -> T:
    """The result of one of two equivalent forms.

    Tracing comes before JAX knows the platform. So both are traced, and the compiler gets one.
    """
    if is_chosen():
        return cpu() if _on_cpu.value else accelerator()

    def form(platform: str) -> T:
        with tracing_for(platform):
            return by_platform(cpu, accelerator)

    return jax.lax.platform_dependent(cpu=lambda: form("cpu"), default=lambda: form("accelerator"))
