"""`kvferry store`. Names and errors come from files, so they are printed as plain, escaped text."""

import json
import time
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from kvferry.cli.flags import HELP

if TYPE_CHECKING:
    from kvferry.store.inspection import Info

app = typer.Typer(
    help="Look into a KV store, check it, or clean it.", no_args_is_help=True, rich_markup_mode=None
)

_Store = Annotated[str, typer.Argument(metavar="STORE", help="A directory or s3://BUCKET/PREFIX.")]
_Json = Annotated[bool, typer.Option("--json", help=HELP["json"])]

_ADVICE = {
    "absent": (
        "the prompt's start had not been stored with that salt and adapter, or had been evicted. "
        "Check that prompts begin alike, with no time or id near their start, and that the store "
        "is large enough."
    ),
    "other_weights": (
        "the prompt was stored only for other weights, or for other settings that change KV, such "
        "as the dtype. Compare the workers' models and flags."
    ),
    "damaged": "an object failed its checks. Run `kvferry store verify`, and check the disk.",
    "too_slow": "the store was too slow. Raise --store-timeout-s, or use faster storage.",
    "unavailable": "the directory or the bucket gave an error.",
}


@app.command()
def info(store: _Store, as_json: _Json = False) -> None:
    """Say what a store holds, and why its workers have missed."""
    from kvferry.store.inspection import open_existing, read_info

    with open_existing(store) as medium:
        found = read_info(medium)
    if as_json:
        print(json.dumps(msgspec.to_builtins(found) | {"advice": _advise(found)}))
        return
    misses = ", ".join(f"{count:,} {cause}" for cause, count in found.misses.items())
    lines = [("objects", f"{found.objects:,}, {_size(found.size_bytes)}")]
    for digest, model in sorted(found.models.items(), key=lambda item: -item[1].size_bytes):
        held = f"{model.objects:,} objects, {_size(model.size_bytes)}"
        lines.append(("model", f"{model.model_id or 'unknown'} ({digest}): {held}"))
    if found.oldest_use_s is not None and found.newest_use_s is not None:
        lines.append(("last used", f"{_time(found.oldest_use_s)} to {_time(found.newest_use_s)}"))
    if found.foreign_files:
        lines.append(("foreign files", f"{found.foreign_files:,}"))
    lines += [
        ("reports", f"{found.reports:,}, one for each time that a worker has run"),
        ("hits", f"{found.hits:,}, with {found.hit_tokens:,} tokens"),
        ("misses", misses),
        ("writes", f"{found.written_objects:,} objects, and {found.failed_saves:,} failed saves"),
    ]
    if found.last_error:
        lines.append(("last error", found.last_error))
    for label, text in lines:
        print(f"{label:<14}{_escaped(text)}")
    print(f"\n{_advise(found)}")


@app.command()
def verify(store: _Store, as_json: _Json = False) -> None:
    """Read every object. Name those that are damaged or foreign, and exit 1 if there is any."""
    from kvferry.store.inspection import find_problems, open_existing

    totals = Counter(objects=0, size_bytes=0, damaged=0, foreign=0)
    with open_existing(store) as medium:
        problems = find_problems(medium, totals)
        if as_json:  # Each problem is printed as it is found, since there may be millions.
            print('{"problems": [', end="")
            for index, each in enumerate(problems):
                print(", " * bool(index) + json.dumps(msgspec.to_builtins(each)), end="")
            print("], " + json.dumps(totals).removeprefix("{"))
        else:
            for each in problems:
                print(_escaped(f"{each.kind}: {each.path}: {each.cause}"))
            print(
                f"Read {totals['objects']:,} objects, {_size(totals['size_bytes'])}: "
                f"{totals['damaged']:,} damaged, {totals['foreign']:,} foreign."
            )
    if totals["damaged"] or totals["foreign"]:
        raise typer.Exit(1)


@app.command()
def prune(
    store: _Store,
    store_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Also evict down to this size, like 50GiB, oldest first."
        ),
    ] = None,
    as_json: _Json = False,
) -> None:
    """Read every object, and delete damaged, foreign and abandoned files, and week-old reports."""
    from kvferry.serve.config import parse_size
    from kvferry.store import inspection

    size_bytes = None if store_size is None else parse_size(store_size)
    with inspection.open_existing(store) as medium:
        deleted = inspection.prune(medium, size_bytes)
    counts = ", ".join(f"{count:,} {why.replace('_', ' ')}" for why, count in deleted.items())
    print(json.dumps({"deleted": deleted}) if as_json else f"Deleted: {counts}.")


def _advise(found: "Info") -> str:
    cause, count = max(found.misses.items(), key=lambda item: item[1])
    total = sum(found.misses.values())
    if not found.reports:
        return "No worker has reported. Check that workers have this --store, and can write to it."
    if found.failed_saves and not found.written_objects:
        return "Every save has failed, so there is nothing to find. The last error says why."
    if not count:
        return "Nothing has missed. A short prompt, or one in a worker's own cache, needs no store."
    advice = f"In {count:,} of {total:,} misses, {_ADVICE[cause]}"
    if cause != "other_weights" and (others := found.misses["other_weights"]):
        advice += f" In {others:,}, {_ADVICE['other_weights']}"
    return advice


def _escaped(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 10) // 10, 4)
    return f"{size_bytes / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def _time(at_s: float) -> str:
    """A file's time can be set to anything, so it is clamped to what `gmtime` takes."""
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(max(at_s, 0), 2**37)))
