"""`jaxrl bench`."""

import argparse
import json
import sys
from pathlib import Path

from jaxrl.bench import measure, report
from jaxrl.bench.workloads import WORKLOADS
from jaxrl.core.settings import checked_number
from jaxrl.errors import InputError, unknown


def bench(flags: argparse.Namespace) -> None:
    if flags.compare:
        print(report.compare(*map(report.read, flags.compare)))
        return
    for name in set(flags.workloads) - set(WORKLOADS):
        raise unknown("workload", name, WORKLOADS)
    repeats = checked_number("--repeats", flags.repeats, int, low=1)
    scale = checked_number("--scale", flags.scale, float, low=1e-3, high=100)
    out = Path(flags.out).expanduser().with_suffix(".json")
    for path in out, out.with_suffix(".png"):
        if path.exists() or not path.parent.is_dir():
            problem = "it exists already" if path.exists() else "its folder does not exist"
            raise InputError(f"Cannot write {path}: {problem}. Choose another --out.")

    names = list(dict.fromkeys(flags.workloads or WORKLOADS))
    measured = measure.measure(
        names, repeats, scale, lambda what: print("timing", what, file=sys.stderr)
    )
    print(report.describe(measured))
    out.write_text(json.dumps(measured, indent=1) + "\n", "utf-8")
    report.draw(measured).savefig(out.with_suffix(".png"), dpi=100)
    print(f"\nSaved {out} and {out.with_suffix('.png')}.")
