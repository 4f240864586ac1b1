"""Named NumPy arrays in orbax's format, written by any one process without the others."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore


class _OwnArrays(ocp.type_handlers.NumpyHandler):
    """orbax's handler copies every array, and silently writes nothing except on process 0."""

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        async def write(value: np.ndarray, info: Any) -> None:
            layout = {"global_shape": value.shape, "local_shape": value.shape, "dtype": value.dtype}
            spec = ocp.type_handlers.get_json_tspec_write(
                info, use_ocdbt=True, process_index=0, **layout
            )
            spec["metadata"]["compressor"] = None  # floats barely shrink
            store = await tensorstore.open(
                spec, create=True, dtype=value.dtype, context=info.ts_context
            )
            await store.write(value, can_reference_source_data_indefinitely=True)

        # Every write ends before one fails, so that none goes on in a folder being removed.
        for error in await asyncio.gather(*map(write, values, infos), return_exceptions=True):
            if error is not None:
                raise error
        return []


def save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write arrays to a new folder."""
    _checkpointer().save(path, arrays)
    (path / "commit_success.txt").write_text("")  # it held the path, and folders get published


def restore(path: Path) -> dict[str, np.ndarray]:
    """What `save` wrote."""
    return _checkpointer().restore(path)


def _checkpointer() -> Any:
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"jaxrl{me}"
    )
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OwnArrays()), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(
        type_handler_registry=types, multiprocessing_options=alone
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
