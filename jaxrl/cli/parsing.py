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
