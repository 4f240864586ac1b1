"""Time jaxrl beside other libraries, on the matched work in contenders/workloads.py.

    python benchmarks/peers.py                      # everything, on whatever device JAX finds
    python benchmarks/peers.py dqn ppo --seeds 1 32 --json speed.json
    python benchmarks/peers.py --jobs 16            # on a GPU, where compiling takes longest

Each contender runs in its own process of this interpreter, with no compilation cache, and only
one is timed at a time. A JAX peer gets the best of three simple ways to use the cores.
Keep the machine otherwise idle. Peers are installed with pip on first use,
under benchmarks/.peers; to do that offline, set PIP_NO_INDEX and PIP_FIND_LINKS. The Gymnasium
workloads need the gymnasium extra.

The exit status is 1 if jaxrl failed, or if a contender's updates or parameters differ from jaxrl's.
"""

import argparse
import importlib
import itertools
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

from contenders.variants import VARIANTS
from contenders.workloads import WORKLOADS

Row = dict[str, Any]

TRAIN, VMAP = "jaxrl_train", "jaxrl_vmap"
_DISTRAX = (
    "distrax==0.1.9 tfp-nightly==0.26.0.dev20261216 dm-tree==0.1.10 gast==0.7.0 decorator==5.3.2 "
    "six==1.17.0"
)
_EQUINOX = "equinox==0.13.8 jaxtyping==0.3.11 wadler-lindig==0.1.8"
_BASELINES = f"stable-baselines3==2.9.2 sbx-rl==0.28.0 {_DISTRAX} tqdm==4.70.2 torch==2.13.0"
# Only what jaxrl's own dependencies lack, so that every side has the same JAX, flax and optax.
PINS = {
    "rejax": f"rejax==0.1.3 gymnax==0.0.9 {_DISTRAX}",
    "jaxnasium": f"jaxnasium==0.1.1 {_EQUINOX} {_DISTRAX}",
    "memorax": f"memorax==1.0.1 flashbax==0.1.3 gymnax==0.0.9 {_DISTRAX}",
    "stable_baselines3": _BASELINES,
    "sbx": _BASELINES,
    "evosax": "evosax==0.3.2",
}


def packages(peer: str) -> Path:
    owner = next(name for name, pins in PINS.items() if pins == PINS[peer])
    return Path(__file__).resolve().parent / ".peers" / owner / sys.implementation.cache_tag


def install(peer: str) -> str | None:
    """Install a peer unless these very pins are there. Returns the reason if that fails."""
    stamp = packages(peer) / "pins.txt"
    if stamp.exists() and stamp.read_text() == PINS[peer]:
        return None
    print(f"Installing {peer}", file=sys.stderr)
    pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", stamp.parent]
    pins = PINS[peer].split()
    # PyTorch needs none of jaxrl's libraries, and cannot be imported without its own.
    torch = [pin for pin in pins if pin.startswith("torch==")]
    for words in filter(None, [torch, ["--no-deps", *(pin for pin in pins if pin not in torch)]]):
        done = subprocess.run([*pip, *words], capture_output=True, text=True)
        if done.returncode:
            return f"pip failed: {last_error(done.stderr)}"
    stamp.write_text(PINS[peer])
    return None


def last_error(log: str) -> str:
    lines = log.strip().splitlines() or ["the process died, perhaps for lack of memory"]
    return next((x for x in reversed(lines) if "error:" in x.lower()), lines[-1])[:200]


def work(row: Row) -> None:
    """A contender's process: compile, say so, wait for the word, and time."""
    name, _, variant = row["contender"].partition(", ")
    if variant:
        VARIANTS[variant]()
    from contenders.timing import measure

    reply, sys.stdout = sys.stdout, sys.stderr
    side = importlib.import_module(f"contenders.{name}")
    workload = WORKLOADS[row["workload"]]
    prepared = side.prepare(workload, row["steps"], row["seeds"])
    start = workload.start_steps and side.prepare(workload, workload.start_steps, row["seeds"])
    print(json.dumps({"note": side.NOTES.get(workload.algorithm)}), file=reply, flush=True)
    if sys.stdin.readline():
        print(json.dumps(measure(prepared, start or None)), file=reply, flush=True)


def describe() -> None:
    """Print the hardware and versions. The driver itself must not hold the device."""
    import jax

    from jaxrl.bench.measure import processor
    from jaxrl.runtime.placement import cores

    device = jax.devices()[0]
    names = ("jaxrl", "jax", "jaxlib", "flax", "optax", "gymnax", "numpy")
    installed = [name for name in names if any(metadata.distributions(name=name))]
    machine = {
        "backend": device.platform,
        "device": device.device_kind,
        "devices": jax.device_count(),
        "cpu": processor(),
        "cores": cores(),
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in installed},
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }
    print(json.dumps(machine))


class Contender:
    """A row's process. Its answers, or the reason for their absence, go into the row."""

    def __init__(self, row: Row, args: argparse.Namespace) -> None:
        self.row, self.args = row, args
        env = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        if self.args.jobs > 1:
            env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if self.row["contender"] in PINS:
            paths = (str(packages(self.row["contender"])), env.get("PYTHONPATH"))
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (it lives as long as the process)
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        command = __file__, "--work", json.dumps(row)
        self.process = subprocess.Popen([sys.executable, *command], env=env, text=True, **pipes)

    def answer(self) -> Row:
        def give_up() -> None:
            self.row["error"] = f"no answer within {self.args.timeout:g} s"
            self.process.kill()

        timer = threading.Timer(self.args.timeout, give_up)
        timer.daemon = True
        timer.start()
        line = next((line for line in self.process.stdout if line.startswith("{")), None)
        timer.cancel()
        if line:
            return json.loads(line)
        self.process.wait()
        self.log.seek(0)
        return {"error": self.row.get("error") or last_error(self.log.read())}

    def await_compiled(self) -> None:
        self.row.update(self.answer())

    def time(self) -> None:
        row = self.row
        if "error" not in row:
            print(file=self.process.stdin, flush=True)
            row.update(self.answer())
        self.process.kill()  # so that its memory is free for the next
        self.process.wait()
        if "error" not in row:
            speeds = {way: speed(row, **times) for way, times in row["timings"].items()}
            row["way"] = max(speeds, key=speeds.__getitem__)
            row.update(steps_per_second=speeds[row["way"]], plain_steps_per_second=speeds["plain"])


def speed(row: Row, seconds: list[float], start_seconds: list[float]) -> float:
    """Steps a second in the steady state: what a run takes, less what its start takes."""
    steps = row["steps"] - WORKLOADS[row["workload"]].start_steps
    spent = statistics.median(seconds) - statistics.median(start_seconds or [0])
    return row["seeds"] * steps / spent if spent > 0 else math.nan


def mismatch(row: Row, ours: Row) -> str | None:
    """How a row's work differs from jaxrl's, beyond conventions on when warm-up ends."""
    slack = {
        "parameters": 0,
        "updates": ours["updates"] / 100,
        "actor_updates": max(1, (ours["actor_updates"] or 0) / 100),
    }
    for name in slack.keys() & row.keys():
        if abs((row[name] or 0) - (ours[name] or 0)) > slack[name]:
            return f"unmatched work: {row[name]} {name}, against jaxrl's {ours[name]}"
    return None


def compare(rows: list[Row]) -> None:
    """Check the work and fill in the ratios, among the rows that have been timed."""
    for _, group in itertools.groupby(rows, lambda row: (row["workload"], row["seeds"])):
        timed = [row for row in group if "steps_per_second" in row]
        if not timed or (ours := timed[0])["contender"] != TRAIN:
            continue
        for row in timed:
            if reason := mismatch(row, ours):
                row.update(error=reason, unmatched=True)
        timed = [row for row in timed if "error" not in row]
        peers = [row for row in timed if row["contender"] not in (TRAIN, VMAP)]
        fastest = max(peers, key=lambda row: row["steps_per_second"], default=None)
        for row in timed:
            if row in peers:
                row["train_over_this"] = ours["steps_per_second"] / row["steps_per_second"]
            elif fastest:
                row["over_fastest_peer"] = row["steps_per_second"] / fastest["steps_per_second"]
                row["fastest_peer"] = fastest["contender"]
                plain = max(peer["plain_steps_per_second"] for peer in peers)
                row["over_plain_peers"] = row["steps_per_second"] / plain


COLUMNS = (
    "workload | seeds | contender | best way | steps/s | spread (runs) | compile s | updates | "
    "parameters | over fastest peer | jaxrl_train over this"
)
HEADER = f"| {COLUMNS} |\n" + "|---" * len(COLUMNS.split("|")) + "|"


def line(row: Row) -> str:
    def shown(name: str, form: str) -> str:
        return form.format(row[name], **row) if row.get(name) is not None else ""

    cells = [row["workload"], f"{row['seeds']:,}", row["contender"]]
    if "error" in row:
        cells += [row["error"].replace("|", "/"), *[""] * 7]
    else:
        seconds = row["timings"][row["way"]]["seconds"]
        spread = (max(seconds) - min(seconds)) / statistics.median(seconds)
        cells += [
            row["way"],
            shown("steps_per_second", "{:,.0f}"),
            f"{spread:.0%} ({len(seconds)})" if len(seconds) > 1 else "",
            shown("compile_seconds", "{:.1f}"),
            shown("updates", "{:,}"),
            shown("parameters", "{:,}"),
            shown("over_fastest_peer", "**{:.2f}x** {fastest_peer}"),
            shown("train_over_this", "{:.2f}x"),
        ]
    return f"| {' | '.join(cells)} |"


def report(rows: list[Row], machine: Row, jobs: int) -> str:
    notes = [
        "steps/s counts all seeds in the median run, less the steps and time of any warm-up.",
        "Spread is the runs' range over their median.",
        "Updates and parameters are one seed's, read from its final state.",
        *([f"Compile times are inflated: {jobs} contenders compiled at once."] if jobs > 1 else []),
        *(["jaxrl_train used every device, the others one."] if machine["devices"] > 1 else []),
        *(f"{x['contender']}, {x['workload']}: {x['note']}." for x in rows if x.get("note")),
    ]
    table = [HEADER, *map(line, rows)]
    about = ", ".join(f"{name} {value}" for name, value in machine.items() if value)
    return "\n".join([about, "", *table, "", *(f"- {note}" for note in dict.fromkeys(notes))])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("words", nargs="*", help=f"algorithms or workloads: {', '.join(WORKLOADS)}")
    add("--seeds", type=int, nargs="+", help="numbers of seeds, in place of each workload's own")
    add("--json", type=Path, metavar="FILE", help="raw timings; other workloads' rows there stay")
    add("--only", nargs="+", metavar="PEER", help="time jaxrl beside these contenders alone")
    add("--variants", action="store_true", help="time jaxrl beside its own variants instead")
    add("--jobs", type=int, default=1, help="contenders that compile at once (default: 1)")
    add("--scale", type=float, default=1.0, help="multiplies the length of every run")
    add("--timeout", type=float, default=180, help="seconds to compile, and to time, a contender")
    add("--work", type=json.loads, help=argparse.SUPPRESS)
    add("--describe", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    known = {*WORKLOADS, *(workload.algorithm for workload in WORKLOADS.values())}
    if unknown := set(args.words) - known:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(sorted(known))}.")
    if min(args.jobs, args.scale, args.timeout, *(args.seeds or ())) <= 0:
        parser.error("--seeds, --jobs, --scale and --timeout must be positive.")
    return args


def plan(args: argparse.Namespace, on_cpu: bool) -> list[Row]:
    rows = []
    for name, workload in WORKLOADS.items():
        if args.words and not {name, workload.algorithm} & set(args.words):
            continue
        peers = [peer for peer in workload.peers if peer in (args.only or [peer])]
        others = [f"{TRAIN}, {name}" for name in VARIANTS] if args.variants else [VMAP, *peers]
        for seeds in args.seeds or (workload.cpu_seeds if on_cpu else workload.gpu_seeds):
            steps = workload.steps(on_cpu, seeds, args.scale)
            for side in (TRAIN, *others):
                rows.append({"workload": name, "seeds": seeds, "contender": side, "steps": steps})
    return rows


def main(args: argparse.Namespace) -> int:
    machine = json.loads(subprocess.check_output([sys.executable, __file__, "--describe"]))
    rows = plan(args, machine["backend"] == "cpu")
    for peer in PINS:
        its_rows = [row for row in rows if row["contender"] == peer]
        if its_rows and (error := install(peer)):
            for row in its_rows:
                row["error"] = error

    timed = {(row["workload"], row["seeds"]) for row in rows}
    earlier = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    if earlier and earlier["machine"] != machine:
        sys.exit(f"{args.json} holds timings of another machine or version. Choose another file.")
    kept = [x for x in earlier.get("rows", []) if (x["workload"], x["seeds"]) not in timed]

    def save() -> None:
        if args.json:
            about = {"machine": machine, "peers": PINS, "jobs": args.jobs, "scale": args.scale}
            args.json.write_text(json.dumps({**about, "rows": kept + rows}, indent=1) + "\n")

    save()
    print(HEADER, file=sys.stderr, flush=True)
    waiting = [row for row in rows if "error" not in row]
    for first in range(0, len(waiting), args.jobs):
        group = [Contender(row, args) for row in waiting[first : first + args.jobs]]
        for contender in group:
            contender.await_compiled()
        # jaxrl.train compiles by running, so it holds device memory. It goes first, to free that.
        for contender in sorted(group, key=lambda one: TRAIN not in one.row["contender"]):
            contender.time()
            compare(rows)
            print(line(contender.row), file=sys.stderr, flush=True)
            save()
    print(report(rows, machine, args.jobs))
    failed = [row for row in rows if "error" in row]
    return any(row.get("unmatched") or row["contender"] == TRAIN for row in failed)


if __name__ == "__main__":
    arguments = parse()
    if arguments.work:
        work(arguments.work)
    elif arguments.describe:
        describe()
    else:
        sys.exit(int(main(arguments)))
