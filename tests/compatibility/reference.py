"""Writes docs/reference.md from the docstrings of the public names. `make reference` runs it."""

import importlib
from pathlib import Path

import griffe

from tests.compatibility.surface import PACKAGES, is_made_by_users

ROOT = Path(__file__).parent.parent.parent
PAGE = ROOT / "docs/reference.md"
MISSING = "This has no docstring."

_OPENING = """# Python reference

This page lists every public name. Later releases keep them all working. It is generated from the
docstrings by `make reference`. To learn the library, start with [the concepts](concepts.md).
"""


def reference():
    root = griffe.load("kvferry", search_paths=[ROOT / "src"], allow_inspection=False)
    parts = [_OPENING]
    parts += (f"- [`kvferry.{package}`](#kvferry{package})" for package in PACKAGES)
    for package in PACKAGES:
        module = importlib.import_module(f"kvferry.{package}")
        summary = root[package].docstring.value.partition("\n\n")[0]
        parts.append(f"\n## `kvferry.{package}`\n\n{summary}")
        for name in sorted(module.__all__):
            parts += _entry(root[package][name], getattr(module, name))
    return "\n".join(parts) + "\n"


def _entry(thing, value):
    yield f"\n### `{thing.name}`\n"
    if thing.is_function:
        yield f"`{_call(thing)}`\n"
    elif thing.is_attribute:
        yield f"`{thing.name} = {thing.value}`\n"
    elif "__init__" in thing.members and is_made_by_users(value):
        yield f"`{_call(thing['__init__'], thing.name)}`\n"
    yield _text(thing)
    if not thing.is_class:
        return
    if "__init__" in thing.members and thing["__init__"].docstring and is_made_by_users(value):
        yield "\n" + _text(thing["__init__"])
    if members := [each for each in thing.all_members.values() if _is_public(each)]:
        yield ""
        yield from map(_member, members)


def _is_public(member):
    if member.name.startswith("_") or _text(member).startswith("Internal"):
        return False
    # An attribute that `__init__` sets is public only if it is documented.
    return (
        member.docstring is not None or member.labels != {"instance-attribute"} or not member.value
    )


def _member(member):
    if member.is_function:
        heading = _call(member)
    else:
        heading = member.name + (f": {member.annotation}" if member.annotation else "")
        if member.annotation and member.value and "class-attribute" in member.labels:
            heading += f" = {member.value}"
    lines = _text(member).splitlines()
    return "\n".join([f"- **`{heading}`**<br>", *(f"  {line}".rstrip() for line in lines)])


def _call(function, name=None):
    written, has_star = [], False
    for each in function.parameters:
        if each.name in ("self", "cls"):
            continue
        if each.kind is griffe.ParameterKind.keyword_only and not has_star:
            written.append("*")
            has_star = True
        default = "" if each.default is None else f" = {each.default}"
        written.append(f"{each.name}: {each.annotation}{default}")
    returns = "" if str(function.returns) == "None" else f" -> {function.returns}"
    return f"{name or function.name}({', '.join(written)}){returns}"


def _text(thing):
    return thing.docstring.value if thing.docstring else MISSING


if __name__ == "__main__":
    PAGE.write_text(reference())
