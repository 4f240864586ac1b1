"""What the commands' parsers share."""

import argparse
from typing import Any, NoReturn

from jaxrl.errors import InputError


class Parser(argparse.ArgumentParser):
    """Reports bad arguments as one message, and never guesses at an abbreviation."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See: {self.prog} --help")


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of every command that trains."""
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    parser.add_argument("--plot", metavar="FILE", help="Save a picture of the result.")
    parser.add_argument("--tensorboard", metavar="DIR", help="Log the curves for TensorBoard.")
    parser.add_argument("--quiet", action="store_true", help="Show no progress.")
    parser.add_argument("--wandb", metavar="PROJECT", help="Log each run to Weights & Biases.")
    add_job_flags(parser)


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    """For a job of several processes."""
    job = parser.add_argument_group("several processes")
    job.add_argument(
        "--distributed",
        action="store_true",
        help="Join the job that SLURM, MPI or a TPU pod started.",
    )
    job.add_argument("--coordinator", metavar="HOST:PORT", help="Or join the job that meets here.")
    job.add_argument("--processes", type=int, metavar="N", help="With --coordinator: how many.")
    job.add_argument("--process-id", type=int, metavar="I", help="Which this one is, from 0.")


def add_reference_flag(parser: argparse.ArgumentParser) -> None:
    """For every command that can take a suite."""
    parser.add_argument(
        "--reference",
        metavar="TASK=RANDOM,SCORE",
        action="append",
        default=[],
        help="The returns that a suite's task is normalized between. Repeatable.",
    )
