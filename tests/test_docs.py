"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.compatibility.surface import surface

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code):
    exec(code, {"__name__": "__main__"})


@each_page
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


@each_page
def test_commands_use_flags_that_exist(page):
    known = set(surface())
    commands = r"kvferry ((?:bench )?[a-z]+)( [^`\n|#]*)"
    for command, arguments in re.findall(commands, page.read_text()):
        for flag in re.findall(r" (--[a-z-]+)", arguments):
            assert f"kvferry {command} {flag}" in known
