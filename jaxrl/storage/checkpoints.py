"""One checkpoint of one wave: its arrays, its tables, and their checksums."""

import json
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxrl.errors import InputError, StorageError
from jaxrl.loops.carry import Carry
from jaxrl.loops.log import Log
from jaxrl.storage import arrays, migrations
from jaxrl.storage.arrays import Arrays
from jaxrl.storage.snapshot import Kept, Snapshot, is_key
from jaxrl.storage.tables import Tables

INDEX = "checkpoint.json"
TABLE_FILES = [f"{name}.csv" for name in Tables._fields]
PARTIAL = ".partial"  # ends the name of anything that is still being written


class DamagedError(StorageError):
    """A checkpoint's files are not the ones that were written."""


def write(path: Path, snapshot: Snapshot, tables: Tables, facts: dict[str, Any]) -> None:
    """Write a checkpoint whole or not at all: it gets its name only once it is on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    for leftover in path.parent.glob("*" + PARTIAL):  # of a process that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        # The agents are apart, so that opening a policy reads no replay.
        arrays.save(partial / "agents.npz", agent_arrays(snapshot))
        arrays.save(partial / "loop.npz", named(_loop(snapshot.carry, snapshot.log)))
        write_tables(partial, tables)
        index = {
            "reached": snapshot.reached,
            **facts,
            "scores": {
                step: {name: x.tolist() for name, x in scores.items()}
                for step, scores in snapshot.scores.items()
            },
            "best": {name: x.tolist() for name, x in snapshot.kept.best.items()},
            "crc32": _checksums(partial),
        }
        write_text(partial / INDEX, json.dumps({**index, "index_crc32": _index_checksum(index)}))
        for file in (file for file in partial.rglob("*") if file.is_file()):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        shutil.rmtree(path, ignore_errors=True)  # only a damaged one can have this name
        partial.rename(path)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise StorageError(
            f"Cannot write the checkpoint {path}: {error.strerror}. If the disk is full, free "
            "some space and resume: earlier checkpoints are intact."
        ) from error


def verified_index(path: Path, part: str = "") -> dict[str, Any]:
    """A checkpoint's index, after checking its files whose names start with `part`."""
    try:
        index = json.loads((path / INDEX).read_text("utf-8"))
        if index.pop("index_crc32") != _index_checksum(index):
            raise ValueError(f"{INDEX} has changed")
        verify(path, {name: x for name, x in index["crc32"].items() if name.startswith(part)})
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise DamagedError(f"The checkpoint {path} is damaged: {error}.") from error
    return index


def verify(folder: Path, checksums: dict[str, int]) -> None:
    """Raise `OSError` or `ValueError` unless these files are as they were written."""
    for name, checksum in checksums.items():
        if _checksum(folder / name) != checksum:
            raise ValueError(f"{name} has changed")


def read(path: Path, index: dict[str, Any], carry: Carry, log: Log) -> Snapshot:
    """A verified checkpoint, in the structures of one run's `carry` and `log`."""
    if (path / "loop.npz").exists():
        saved = arrays.restore(path / "loop.npz")
    else:
        saved = migrations.with_joined_ring(migrations.stored_arrays(path / "loop"), carry.memory)
        saved = migrations.with_log_columns(saved, read_tables(path).curves.columns, log)
    loop = fitted(path, saved, _loop(carry, log), resizable="log.")
    scores = {
        int(step): {name: np.float32(x) for name, x in scores.items()}
        for step, scores in index["scores"].items()
    }
    agents = read_agents(path)
    labels = {name.partition("/")[0] for name in agents if "/" in name}
    kept = Kept(
        {label: fitted(path, selected(agents, label), carry.state) for label in sorted(labels)},
        {name: np.array(x) for name, x in index.get("best", {}).items()},
    )
    carry = loop["carry"].replace(state=fitted(path, selected(agents), carry.state))
    return Snapshot(index["reached"], carry, loop["log"], scores, kept)  # type: ignore[arg-type]


def agent_arrays(snapshot: Snapshot) -> Arrays:
    """A wave's last agents by their paths, and any kept ones under a label, as `best/updates`."""
    kept = snapshot.kept.agents.items()
    labelled = {f"{label}/{name}": x for label, one in kept for name, x in named(one).items()}
    return named(snapshot.carry.state) | labelled


def read_agents(path: Path) -> Arrays:
    """A checkpoint's `agent_arrays`."""
    if (path / "agents.npz").exists():
        return arrays.restore(path / "agents.npz")
    return migrations.with_same_reward_scale(migrations.stored_arrays(path / "agents"))


def selected(agents: Arrays, label: str = "") -> Arrays:
    """Of `agent_arrays`, those with a label, or else the last agents'."""
    split = {name: name.rpartition("/") for name in agents}
    return {own: agents[name] for name, (its, _, own) in split.items() if its == label}


def write_tables(folder: Path, tables: Tables) -> dict[str, int]:
    """Write each table as a CSV file, and return the files' checksums."""
    for name, frame in zip(TABLE_FILES, tables, strict=True):
        write_text(folder / name, as_csv(frame))
    return {name: _checksum(folder / name) for name in TABLE_FILES}


def as_csv(frame: pd.DataFrame) -> str:
    """A table in which no text is a formula."""
    return frame.rename(columns=_as_text).apply(_as_texts).to_csv(index=False, lineterminator="\n")


def _as_texts(column: pd.Series) -> pd.Series:
    return column if column.dtype.kind in "biuf" else column.map(_as_text)


def read_tables(folder: Path) -> Tables:
    """What `write_tables` wrote, to the last digit."""
    runs, curves, episodes = (pd.read_csv(folder / name) for name in TABLE_FILES)
    # A file without rows cannot show its types.
    return Tables(runs, curves, episodes.astype(dict.fromkeys(episodes, int) | {"return": float}))


def write_text(path: Path, text: str) -> None:
    """Replace a file at once, so that a crash leaves the old one or the new one."""
    partial = path.with_name(path.name + PARTIAL)
    with partial.open("wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from running a label as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def _loop(carry: Carry, log: Log) -> dict[str, Any]:
    return {"carry": carry.replace(state=None), "log": log}


def named(tree: Any) -> dict[str, Any]:
    """A pytree's arrays under their paths, such as `params.0.params.q.bias`."""
    found: dict[str, Any] = {}
    for path, x in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "_") or "state"
        while name in found:  # the keys "a.b" and "a", then "b", must not overwrite each other
            name += "'"
        found[name] = x
    return {name: x for name, x in found.items() if x.size}


def fitted(path: Any, saved: Arrays, like: Any, resizable: str | tuple[()] = ()) -> Any:
    """Stacked arrays from `path` in the structure of `like`, if they fit it."""
    wanted = named(like)
    saved = migrations.with_todays_weights(saved, wanted)
    for name in saved.keys() | wanted.keys():
        fits = name in saved and name in wanted
        if fits and not is_key(wanted[name]) and not name.startswith(resizable):
            have, want = saved[name], wanted[name]
            if have.dtype.kind == "V" and have.itemsize == want.dtype.itemsize:
                have = saved[name] = have.view(want.dtype)
            fits = have.shape[1:] == want.shape and have.dtype == want.dtype
        if not fits:
            raise InputError(f"{path} was saved with another env or config: {name} does not fit.")
    runs, leaves = len(next(iter(saved.values()))), (saved[name] for name in wanted)
    return jax.tree.map(
        lambda x: next(leaves) if x.size else np.zeros((runs, *x.shape), x.dtype), like
    )


def _checksums(folder: Path) -> dict[str, int]:
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): _checksum(file) for file in files}


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as opened:
        while block := opened.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _index_checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index).encode())
