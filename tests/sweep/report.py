"""Turns the sweep's verdicts into their part of docs/models.md."""

import re
import textwrap
from collections import defaultdict

import transformers

START, END = "<!-- sweep -->", "<!-- end of sweep -->"


def with_report(page, verdicts):
    """The page's text with a new report between its two marker lines."""
    before, start, rest = page.partition(START + "\n")
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"the page needs the lines {START} and {END}")
    return f"{before}{start}\n{_report(verdicts)}\n\n{end}{after}"


def _report(verdicts):
    types, by_reason = defaultdict(list), defaultdict(list)
    for model_type, verdict in sorted(verdicts.items()):
        types[verdict.outcome].append(model_type)
        if verdict.outcome == "refused":
            by_reason[_general_reason(verdict.reason)].append(model_type)
    groups = sorted(by_reason.items(), key=lambda group: (-len(group[1]), group[0]))
    rows = [f"| {reason} | {_spans(names)} |" for reason, names in groups]
    parts = [
        _wrap(
            f"With transformers {transformers.__version__}, kvferry serves "
            f"{len(types['matches'])} of {len(verdicts)} model types:"
        ),
        _wrap(f"{_spans(types['matches'])}."),
        f"It refuses {len(types['refused'])}:",
        "\n".join(["| Reason | Model types |", "|---|---|", *rows]),
    ]
    if names := types["unbuilt"]:
        parts.append(_wrap(f"Not tried, as no tiny model of them runs: {_spans(names)}."))
    if names := types["wrong"] + types["error"]:
        parts.append(_wrap(f"Neither served correctly nor refused: {_spans(names)}."))
    return "\n\n".join(parts)


def _general_reason(reason):
    """Take out the type's name and the details, so that like reasons are equal."""
    reason = re.sub(r" \(.*", "", reason.partition(": ")[2])
    reason = re.sub(r"\blayer \d+", "a layer", reason)
    return " ".join(reason.split()).replace("|", r"\|")


def _spans(names):
    return ", ".join(f"`{name}`" for name in names)


def _wrap(text):
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)
