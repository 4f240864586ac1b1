"""The manual's examples run, its links lead somewhere, and its API reference is current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from jaxrl.algorithms import registry
from jaxrl.cli.main import main
from jaxrl.errors import unknown
from jaxrl.experiment import planning as plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(<!-- (?:not run|needs the suites) -->\n+)?```(python|sh|toml)\n(.*?)```", re.DOTALL
)
MOST_SEEDS = 2


def examples(page):
    return [(kind, code) for skip, kind, code in BLOCK.findall(page.read_text("utf-8")) if not skip]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(x, marks=[pytest.mark.long] * (x.name != "README.md"), id=x.name)
        for x in PAGES
        if examples(x)
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    seeds = plan._seeds

    def fewer(given):  # only counts, since a study lists its own seeds
        return seeds(given)[: MOST_SEEDS if isinstance(given, int) else None]

    monkeypatch.setattr(plan, "_seeds", fewer)
    namespace = {"__name__": "__main__"}
    for kind, code in examples(page):
        if kind == "python":
            code = re.sub(
                r"(?m)^STEPS, TRIALS, SEEDS = .*", "STEPS, TRIALS, SEEDS = 4_500, 2, 1", code
            )
            exec(compile(code, page.name, "exec"), namespace)
        elif kind == "toml":  # its first line is a comment that names the file
            Path(code.split()[1]).write_text(code)
        else:
            for command in re.findall(
                r"(?:^|&& )jaxrl (.*)", code.replace("\\\n", " "), re.MULTILINE
            ):
                assert main(shlex.split(command, comments=True)) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([\w./-]+)[)#]", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_is_current():
    generator = runpy.run_path(ROOT / "docs" / "generate_api.py")
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run docs/generate_api.py"


def test_other_libraries_names_lead_to_ours():
    page = (ROOT / "docs" / "other-libraries.md").read_text("utf-8")
    rows = [re.findall(r"`(\w+)`", x) for x in page.splitlines() if x.startswith("| `")]
    assert len(rows) > 20
    for ours, *theirs in rows:
        for name in theirs:
            assert f"Did you mean '{ours}'" in str(unknown("setting", name, [ours])), name
