"""A table of several results or suites, and that table as a file."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxrl.analysis import report
from jaxrl.analysis.suite import are_suites, compare_suites
from jaxrl.errors import InputError
from jaxrl.storage.checkpoints import as_csv

LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def compare(results: Mapping[str, Any], threshold: float | None = None) -> pd.DataFrame:
    """A row for each setting of each result or suite, with 95% intervals.

    The columns hold the interquartile mean, and the probability that a run beats a run of the first
    row. With a `threshold`, they add how many runs' training return reached it, and the median
    steps to do so over all runs, which is infinite unless most did. Environment parameters that
    differ between the results, such as the step limit, get columns too.

    Suites' scores are normalized, and also give their mean, median and optimality gap.
    """
    if not are_suites(results):
        return report.compare_results(results, threshold)
    if threshold is not None:
        raise InputError("A threshold is a return on one task. Compare the suites' .results.")
    return compare_suites(results)


def save_table(table: pd.DataFrame, path: str | Path) -> None:
    """Save a table as `.md`, `.tex` or `.csv`. The first two put intervals beside their values."""
    path = Path(path).expanduser()
    if not isinstance(table, pd.DataFrame) or path.suffix.lower() not in FORMATS:
        raise InputError("save_table takes a table, and a path that ends in .md, .tex or .csv.")
    try:
        path.write_bytes(FORMATS[path.suffix.lower()](table).encode())
    except OSError as error:
        raise InputError(f"Cannot save a table as {path}: {error.strerror}.") from error


def _cells(table: pd.DataFrame, escaped: Callable[[str], str]) -> list[list[str]]:
    def shown(x: Any) -> str:
        text = "" if pd.isna(x) else report.text(x)
        return escaped(" ".join(text.split()))

    table = report.with_intervals(table)
    return [[*map(shown, row)] for row in (table.columns, *table.itertuples(index=False))]


def _markdown(table: pd.DataFrame) -> str:
    marks = re.compile(r"[\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]")
    head, *rows = _cells(table, lambda text: marks.sub(r"\\\g<0>", text))
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def _latex(table: pd.DataFrame) -> str:
    head, *rows = _cells(table, lambda text: text.translate(str.maketrans(LATEX)))
    # After the end of a row, a bracket or a star would be read as its option.
    head_line, *lines = (
        re.sub(r"^[\[*]", r"{\g<0>}", " & ".join(x)) + r" \\" for x in (head, *rows)
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(head) - 1)}}}"
    return "\n".join(
        [begin, r"\hline", head_line, r"\hline", *lines, r"\hline", "\\end{tabular}\n"]
    )


FORMATS = {".md": _markdown, ".tex": _latex, ".csv": as_csv}
