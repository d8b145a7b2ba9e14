"""Programs that were written against an earlier release still work.

Each `release-*` folder has that release's surface and the examples in its manual. Never edit them.
"""

import ast
import re
import runpy
from pathlib import Path

import pytest

from tests.compatibility.surface import surface

HERE = Path(__file__).parent


def each_file(pattern):
    paths = sorted(HERE.glob(f"release-*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


@each_file("*.py")
def test_a_released_example_runs(path):
    runpy.run_path(str(path), run_name="__main__")


@each_file("surface.txt")
def test_every_released_line_still_holds(path):
    current = {line.partition("(")[0]: line for line in surface()}
    released = path.read_text().splitlines()
    assert [old for old in released if not accepts(current.get(old.partition("(")[0]), old)] == []


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("f(a, b=1, c=2, *, d=3, e=4)", True),
        ("f(a=0, b=1, *, d=3)", True),
        ("f(a, c=2, b=1, *, d=3)", False),
        ("f(a, b=2, *, d=3)", False),
        ("f(a, b=1, *, d=3, e)", False),
        ("f(a, b=1)", False),
        ("f(a, *, b=1, d=3)", False),
        ("f", False),
        (None, False),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(new, is_compatible):
    assert accepts(new, "f(a, b=1, *, d=3)") is is_compatible


def accepts(new, old):
    """Whether every call that fits the old line of the surface means the same under the new one."""
    if new is None or "(" not in new or "(" not in old:
        return new == old
    (new_order, new_defaults), (old_order, old_defaults) = parameters(new), parameters(old)
    return (
        new_order[: len(old_order)] == old_order
        and old_defaults.keys() <= new_defaults.keys()
        and all(old_defaults[name] in (None, new_defaults[name]) for name in old_defaults)
        and all(new_defaults[name] for name in new_defaults.keys() - old_defaults.keys())
    )


def parameters(line):
    """The positional parameters in order, and each parameter's default as text, or None."""
    signature = re.sub(r"<[^>]*>", lambda found: repr(found[0]), line[line.index("(") :])
    parsed = ast.parse(f"def f{signature}: ...").body[0].args
    order = [each.arg for each in parsed.posonlyargs + parsed.args]
    values = [None] * (len(order) - len(parsed.defaults)) + parsed.defaults + parsed.kw_defaults
    names = order + [each.arg for each in parsed.kwonlyargs]
    return order, {
        name: value and ast.unparse(value) for name, value in zip(names, values, strict=True)
    }
