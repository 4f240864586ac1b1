"""A run folder: what an experiment is, and where each of its waves has got to.

docs/run-folders.md describes the format.
"""

import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import uuid
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import tomli_w

from jaxrl.errors import InputError, StorageError
from jaxrl.storage import arrays, checkpoints
from jaxrl.storage.arrays import Arrays
from jaxrl.storage.checkpoints import DamagedError
from jaxrl.storage.snapshot import Snapshot
from jaxrl.storage.tables import Tables

FORMAT = 2
CONFIG, MANIFEST, LOCK, STARTS = "config.toml", "manifest.json", "lock", "starts.npz"
KEPT_CHECKPOINTS = 2
PACKAGES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "gymnax", "numpy")


def locate(folder: str | Path) -> Path:
    """Its absolute path, which outlasts a change of directory."""
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"A run folder is given by its path, not by {folder!r}.")
    return Path(folder).expanduser().resolve()


def machine() -> dict[str, Any]:
    """The software and hardware that this process runs on."""
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "backend": jax.default_backend(),
        "device": jax.local_devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "platform": platform.platform(),
    }


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The lock ends with the process, however that ends."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing to {folder}. Wait for it, or stop it."
            ) from None
    with lock:
        yield


def refuse_existing(folder: Path) -> None:
    """A new experiment needs a folder that is missing or empty."""
    leftovers = LOCK, STARTS, MANIFEST + checkpoints.PARTIAL  # of a process killed as it began
    with _writing(folder):
        taken = folder.is_file() or any(x.name not in leftovers for x in folder.glob("*"))
    if taken:
        raise InputError(f"{folder} already exists. Choose another folder, or resume this one.")


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Save the manifest, and its experiment again as a config file that reproduces it."""
    with _writing(folder):
        checkpoints.write_text(folder / MANIFEST, json.dumps(manifest))
        checkpoints.write_text(folder / CONFIG, tomli_w.dumps(manifest["experiment"]))


def write_starts(folder: Path, starts: Sequence[Arrays]) -> None:
    """Keep the agents that runs start from, since their source may be gone by a resume."""
    if starts:
        with _writing(folder):
            each = enumerate(starts)
            arrays.save(
                folder / STARTS, {f"{i}/{name}": x for i, one in each for name, x in one.items()}
            )


def read_starts(folder: Path, manifest: dict[str, Any]) -> list[Arrays]:
    """What `write_starts` wrote."""
    starts: list[Arrays] = [{} for _ in range(manifest.get("starts", 0))]
    try:
        for name, x in arrays.restore(folder / STARTS).items() if starts else ():
            index, _, own = name.partition("/")
            starts[int(index)][own] = x
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise DamagedError(f"{folder / STARTS} is damaged: {error}.") from error
    return starts


def lasting(manifest: dict[str, Any], steps: int) -> dict[str, Any]:
    """The manifest of the same experiment with so many steps, not yet finished."""
    rest = {key: x for key, x in manifest.items() if key not in ("finished", "extending_to")}
    return {**rest, "experiment": {**manifest["experiment"], "steps": steps}}


def check_resumable(folder: Path, manifest: dict[str, Any]) -> None:
    """Refuse a finished run that has nothing to go on from."""
    if "finished" in manifest and not (folder / "waves").exists():
        raise InputError(f"{folder} has lost its checkpoints, in waves/. It can only be loaded.")


def reopen(folder: Path, manifest: dict[str, Any], steps: int) -> dict[str, Any]:
    """The manifest of a run that goes on to `steps`. Its old result stands until it gets there."""
    manifest = {key: x for key, x in manifest.items() if key != "extending_to"}
    manifest.setdefault("id", uuid.uuid4().hex[:16])
    if steps > manifest["experiment"]["steps"]:
        manifest["extending_to"] = steps
    before, now = [manifest, *manifest.get("resumed_on", [])][-1]["versions"], machine()
    changed = [f"{x} {before[x]}" for x in ("jaxrl", "jax") if before[x] != now["versions"][x]]
    if changed and ("finished" not in manifest or "extending_to" in manifest):
        warnings.warn(
            f"{folder} was trained with {' and '.join(changed)}. It goes on from its checkpoints, "
            "but neither version alone would repeat its numbers exactly.",
            stacklevel=2,
        )
    return manifest | {"format": FORMAT, "resumed_on": [*manifest.get("resumed_on", []), now]}


def finish(
    folder: Path, manifest: dict[str, Any], tables: Tables, seconds: dict[str, float]
) -> None:
    """Write the whole experiment's tables, and only then mark it as finished."""
    with _writing(folder):
        checksums = checkpoints.write_tables(folder, tables)
    write_manifest(folder, {**manifest, "finished": {"seconds": seconds, "crc32": checksums}})


def final_tables(folder: Path, manifest: dict[str, Any]) -> Tables:
    """The tables that `finish` wrote, unless a spreadsheet or a broken copy has changed them."""
    try:
        checkpoints.verify(folder, manifest["finished"]["crc32"])
    except (OSError, ValueError) as error:
        raise DamagedError(
            f"The tables in {folder} are damaged: {error}. Write them again from the checkpoints "
            f"with: jaxrl resume {folder}"
        ) from error
    return checkpoints.read_tables(folder)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write to {folder}: {error.strerror}. Any checkpoints in it are intact."
        ) from error


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of a folder in a format that this version knows."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}.")
    manifest = read_index(folder / MANIFEST, "experiment", "labels", "waves")
    return {"first_format": manifest["format"], **manifest}


def read_index(path: Path, *keys: str) -> dict[str, Any]:
    """A folder's JSON file, which must have these keys and a format that this version knows."""
    try:
        index = json.loads(path.read_text("utf-8-sig"))
        if index["format"] not in range(1, FORMAT + 1):
            raise StorageError(
                f"{path.parent} has format {index['format']}, and this jaxrl reads formats up "
                f"to {FORMAT}. Upgrade jaxrl."
            )
        return {**index, **{key: index[key] for key in keys}}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error!r}.") from error


def write_file(path: Path, text: str) -> None:
    """Replace one of a folder's files."""
    with _writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        checkpoints.write_text(path, text)


@contextlib.contextmanager
def created(folder: Path) -> Iterator[None]:
    """Be the only writer of a folder that must be new."""
    refuse_existing(folder)
    with locked(folder):
        refuse_existing(folder)  # another process may have been faster
        yield


def save(
    folder: Path, wave: int, snapshot: Snapshot, tables: Tables, facts: dict[str, Any], kept: int
) -> None:
    """Checkpoint a wave, and only then drop older ones, but never its last up to step `kept`."""
    checkpoints.write(checkpoint(folder, wave, snapshot.reached), snapshot, tables, facts)
    older = history(folder, wave, snapshot.reached)[KEPT_CHECKPOINTS:]
    for old in set(older) - set(history(folder, wave, kept)[:1]):
        shutil.rmtree(old)


def checkpoint(folder: Path, wave: int, step: int) -> Path:
    """Where a wave's checkpoint for a step belongs."""
    return _wave(folder, wave) / f"{step:010d}"


def history(folder: Path, wave: int, steps: int) -> list[Path]:
    """A wave's checkpoints up to a step, newest first. Later ones belong to a longer run."""
    paths = _wave(folder, wave).glob("[0-9]" * 10)
    return sorted((path for path in paths if int(path.name) <= steps), reverse=True)


def last_good(folder: Path, wave: int, steps: int) -> tuple[Path, dict[str, Any]] | None:
    """A wave's newest undamaged checkpoint and its index, or None if it has not been saved yet."""
    paths = history(folder, wave, steps)
    for path in paths:
        try:
            return path, checkpoints.verified_index(path)
        except DamagedError as error:
            if path == paths[-1]:
                raise DamagedError(
                    f"{error} There is no earlier good one. To train its runs again, "
                    f"delete {_wave(folder, wave)} and resume."
                ) from error
            warnings.warn(f"{error} Using the one before it.", stacklevel=2)
    return None


def _wave(folder: Path, wave: int) -> Path:
    return folder / "waves" / f"{wave:04d}"
