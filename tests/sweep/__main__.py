"""Checks kvferry against transformers on a tiny random model of every causal model type."""

import argparse
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

# The libraries read these when they are imported. A process with one thread is safe to fork.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")

import torch
import transformers

from tests.sweep.isolation import judge_apart
from tests.sweep.report import with_report
from tests.sweep.shapes import MODEL_TYPES
from tests.sweep.verdicts import FAILURES, OUTCOMES, judge

MIN_MATCHES = 110
PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def main():
    arguments = _parse_arguments()
    _warm_up()
    verdicts = {}
    for model_type, verdict in judge_apart(arguments.types or MODEL_TYPES, arguments.jobs):
        verdicts[model_type] = verdict
        details = " ".join(filter(None, [verdict.reason, verdict.note and f"[{verdict.note}]"]))
        print(f"{model_type:26} {verdict.outcome:8} {details}".rstrip(), flush=True)
    totals = Counter(verdict.outcome for verdict in verdicts.values())
    print(", ".join(f"{outcome}: {totals[outcome]}" for outcome in OUTCOMES))
    problems = []
    if failed := [name for name, verdict in verdicts.items() if verdict.outcome in FAILURES]:
        problems.append(f"neither served correctly nor refused: {', '.join(failed)}")
    if not arguments.types:
        if totals["matches"] < MIN_MATCHES:
            problems.append(f"fewer than {MIN_MATCHES} types match")
        if PAGE.exists():
            problems += _keep_page(verdicts, arguments.write)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="model types (default: all)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="types to try at once")
    parser.add_argument("--write", action="store_true", help="rewrite the lists in docs/models.md")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.types if name not in MODEL_TYPES]:
        parser.error(f"not a causal model type in transformers: {', '.join(unknown)}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.write and arguments.types:
        parser.error("--write needs a full run, so name no types")
    if arguments.write and not PAGE.exists():
        parser.error(f"--write needs {PAGE}")
    return arguments


def _warm_up():
    """Import and compile here, once, what every forked process would otherwise need for itself."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="kvferry-sweep-") as folder:
        judge("llama", folder)


def _keep_page(verdicts, write):
    """Rewrite the page or check it, and return what is wrong with it."""
    text = PAGE.read_text()
    try:
        current = with_report(text, verdicts)
    except ValueError as error:
        return [f"{PAGE}: {error}"]
    if write:
        PAGE.write_text(current)
    elif current != text:
        return [f"{PAGE} is out of date: run python -m tests.sweep --write"]
    return []


if __name__ == "__main__":
    sys.exit(main())
