"""Parses the command line. JAX is imported only once a command needs it, so help is instant."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from jaxrl.algorithms import BUILT_IN
from jaxrl.cli.parsing import Parser, add_job_flags, add_reference_flag, add_report_flags
from jaxrl.envs.quick_import import import_gymnax
from jaxrl.errors import InputError, StorageError

OWN_FLAGS = ("train", "tune")  # theirs depend on the algorithm, so they parse them themselves


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        parser = _parser()
        parsed, rest = parser.parse_known_args(arguments)
        if rest and parsed.command not in OWN_FLAGS:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        _join_job(arguments)
        gc.disable()  # these imports make no garbage, but so many objects that each search is slow
        try:
            import_gymnax()
            from jaxrl.cli import commands
        finally:
            gc.freeze()
            gc.enable()

        with warnings.catch_warnings():  # which puts `showwarning` back afterwards
            warnings.showwarning = lambda message, *_: print(f"jaxrl: {message}", file=sys.stderr)
            commands.COMMANDS[parsed.command](rest if parsed.command in OWN_FLAGS else parsed)
        sys.stdout.flush()  # so that a closed pipe shows here
    except BrokenPipeError:
        for stream in sys.stdout, sys.stderr:  # Python would flush them again, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except (InputError, StorageError) as error:
        print(f"jaxrl: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("jaxrl: stopped. A run with --out goes on with: jaxrl resume DIR", file=sys.stderr)
        return 130
    return 0


def _join_job(arguments: Sequence[str] | None) -> None:
    """This must come first, since importing gymnax starts JAX's back end."""
    add_job_flags(parser := Parser(prog="jaxrl train", add_help=False))
    flags = parser.parse_known_args(arguments)[0]
    job = flags.coordinator, flags.processes, flags.process_id
    if flags.distributed or job != (None,) * 3:
        from jaxrl.runtime import processes

        processes.join(*job)


def _parser() -> Parser:
    algorithms = ", ".join(name.replace("_", "-") for name in BUILT_IN)
    parser = Parser(
        prog="jaxrl",
        description="Reinforcement learning in JAX.",
        epilog="Try: jaxrl train dqn --env CartPole-v1 --seeds 32",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, **options)

    command("train", f"Train one of: {algorithms}.", add_help=False)
    command("tune", "Search for an algorithm's best settings.", add_help=False)

    resume = command("resume", "Finish or extend the experiment in a run folder.")
    resume.add_argument("folder")
    resume.add_argument("--steps", help="Extend every run to this many steps.")
    resume.add_argument("--memory-gib", metavar="X", help="Memory to use on each device.")
    resume.add_argument("--checkpoint-seconds", metavar="X", help="Seconds between checkpoints.")
    resume.add_argument(
        "--join-kernels", action=argparse.BooleanOptionalAction, help="jaxrl's CPU compiler pass."
    )
    resume.add_argument("--devices-per-run", metavar="N", help="Devices that share each run.")
    add_report_flags(resume)

    score = command("eval", "Score a saved policy on new episodes.")
    score.add_argument("folder")
    score.add_argument("--run", type=int, default=0, help="Which run (default: 0).")
    score.add_argument("--episodes", default="100", help="How many episodes (default: 100).")
    score.add_argument("--seed", type=int, default=0, help="Their seed (default: 0).")
    score.add_argument("--greedy", action=argparse.BooleanOptionalAction, help="Or else sample.")
    score.add_argument("--gif", metavar="FILE", help="Save one episode as an animation.")
    score.add_argument("--json", action="store_true", help="Print one JSON object.")

    plot = command("plot", "Draw one or more run folders.")
    plot.add_argument("folders", nargs="+")
    plot.add_argument("--out", metavar="FILE", help="Default: plot.png in the first folder.")
    plot.add_argument(
        "--kind",
        default="auto",
        help="curves, profile; sensitivity, heatmap; or for suites aggregates, improvement, tasks.",
    )
    add_reference_flag(plot)
    plot.add_argument("--metric", default="train_return", help="The column that curves show.")

    compare = command("compare", "Compare run folders and their settings with the first.")
    compare.add_argument("folders", nargs="+")
    compare.add_argument("--threshold", type=float, help="Also count the steps to this return.")
    compare.add_argument("--out", metavar="FILE", help="Save the table as .md, .tex or .csv.")
    add_reference_flag(compare)
    compare.add_argument("--json", action="store_true", help="Print the rows as JSON.")

    bench = command("bench", "Time standard workloads on this device, in under two minutes.")
    bench.add_argument(
        "workloads", nargs="*", help="cartpole, minatar, atari or ppo (default: all)."
    )
    bench.add_argument(
        "--out", default="bench.json", help="The report, with its picture beside it."
    )
    bench.add_argument("--repeats", type=int, default=3, help="Timed runs of each (default: 3).")
    bench.add_argument("--scale", type=float, default=1, help="Multiplies the length of each.")
    bench.add_argument("--compare", nargs=2, metavar="FILE", help="Compare two reports instead.")

    listing = command("list", "List the algorithms, the environments and the other suites.")
    listing.add_argument("suite", nargs="?", help="List this suite's tasks instead.")
    return parser
