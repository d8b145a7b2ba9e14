"""The `kvferry` command. Each subcommand imports what it needs only when it runs."""

import sys
from typing import Annotated

import typer

from kvferry import __version__
from kvferry.cli import bench, doctor, generate, replay, serve, store
from kvferry.errors import KVFerryError

__all__ = ["main"]

app = typer.Typer(
    help="Serve language models with prefill and decode in separate workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate.generate)
app.command()(serve.serve)
app.command()(serve.worker)
app.command()(serve.router)
app.command()(replay.replay)
app.add_typer(store.app, name="store")
app.add_typer(bench.app, name="bench")
app.command()(doctor.doctor)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvferry {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="kvferry")
    except KVFerryError as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
