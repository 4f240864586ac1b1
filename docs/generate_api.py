"""Write api.md from the docstrings: python docs/generate_api.py"""

import dataclasses
import inspect
import re
from pathlib import Path

import jaxrl
from jaxrl.algorithms import BUILT_IN
from jaxrl.core.settings import Settings
from jaxrl.networks import notation

PAGE = Path(__file__).with_name("api.md")


def signature(name, thing):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name not in ("self", "parent")
        and (parameter.name, parameter.default) != ("name", None)
    ]
    return name + re.sub(r"<[^>]*>|MISSING", "...", str(inspect.Signature(parameters)))


def prose(thing):
    """A docstring as Markdown, in which the entries under Args and the like become a list."""
    lines, (text, prompt, example) = [], (inspect.getdoc(thing) or "").partition(">>> ")
    for line in text.splitlines():
        is_entry = line.startswith("    ") and not line.startswith("     ") and ": " in line
        name, _, rest = line.strip().partition(": ")
        lines.append(f"- `{name}`: {rest}" if is_entry and " " not in name else line.strip())
    return "\n".join(lines) + (f"\n```pycon\n{prompt}{example}\n```" if prompt else "")


def settings_table(cls):
    rows = ["| setting | default | meaning |", "|---|---|---|"]
    for field in dataclasses.fields(cls):
        default = (
            "" if field.default is dataclasses.MISSING else f"`{notation.write(field.default)}`"
        )
        meaning = field.metadata["doc"].replace("|", r"\|")
        rows.append(f"| `{field.name}` | {default} | {meaning} |")
    return "\n".join(rows)


def members(cls):
    """A class's own documented methods and properties."""
    for name, member in {
        k: x
        for base in cls.__mro__[::-1]
        if base.__module__.startswith("jaxrl")
        for k, x in vars(base).items()
    }.items():
        if name.startswith("_") or name == "replace" or not getattr(member, "__doc__", None):
            continue
        if inspect.isfunction(member) or isinstance(member, property):
            shown = signature(name, member) if inspect.isfunction(member) else name
            yield f"- `.{shown}`: {' '.join(prose(member).split())}"


def entry(name, thing):
    if not inspect.isclass(thing):
        return [f"### `{signature(name, thing)}`", prose(thing)]
    if issubclass(thing, Settings):
        return [f"### `{name}`", prose(thing), settings_table(thing)]
    is_built_by_users = not issubclass(thing, Exception | jaxrl.Result | jaxrl.Run | jaxrl.Progress)
    title = signature(name, thing) if is_built_by_users else name
    return [f"### `{title}`", prose(thing), "\n".join(members(thing))]


def module_entries(name, module):
    yield from (f"## `{name}`", prose(module))
    for member, thing in vars(module).items():
        is_own = getattr(thing, "__module__", None) == module.__name__
        is_public = not member.startswith("_") and callable(thing) and not hasattr(thing, "apply")
        if is_public and (is_own or member in getattr(module, "__all__", ())):
            yield from entry(f"{name}.{member}", thing)


def page():
    public = {name: getattr(jaxrl, name) for name in sorted(jaxrl.__all__, key=str.lower)}
    modules = [name for name, x in public.items() if inspect.ismodule(x) and name not in BUILT_IN]
    parts = [
        "# API reference",
        "`docs/generate_api.py` writes this page from the docstrings.",
        "## `jaxrl`",
    ]
    for name, thing in public.items():
        parts += [] if inspect.ismodule(thing) else entry(name, thing)
    for name in (*modules, *BUILT_IN):
        parts += module_entries(name, public[name])
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
