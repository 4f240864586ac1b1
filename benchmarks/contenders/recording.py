"""Raw results, as files in benchmarks/results, and their tables in the manual."""

import json
import re
import tempfile
from pathlib import Path

import filelock
import jax

from jaxrl.bench.measure import processor
from jaxrl.runtime.placement import cores


def record(name, rows):
    """Merge named rows into the benchmark's file, each with what it was measured on."""
    path = Path(__file__).parents[1] / "results" / f"{name}.json"
    machine = {"device": jax.devices()[0].device_kind, "cpu": processor(), "cores": cores()}
    rows = {key: {**row, **machine, "jax": jax.__version__} for key, row in rows.items()}
    with filelock.FileLock(Path(tempfile.gettempdir()) / "jaxrl-results.lock"):
        rows = (json.loads(path.read_text()) if path.exists() else {}) | rows
        lines = (f" {json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def replace_table(page, start, table):
    """Put `table` in place of the one whose header begins with `start`, on a page of the manual."""
    path = Path(__file__).parents[2] / "docs" / page
    path.write_text(re.sub(re.escape(start) + r".*(\n\|.*)*", table, path.read_text()))
