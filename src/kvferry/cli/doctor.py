"""`kvferry doctor`."""

from typing import Annotated

import typer

from kvferry.cli.flags import HELP


def doctor(
    urls: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[URL URL]", help="A prefill and a decode worker, to test as a pair."
        ),
    ] = None,
    key_file: Annotated[str | None, typer.Option(help=HELP["key_file"])] = None,
) -> None:
    """Say which devices and transports work here, or between two running workers."""
    from kvferry.serve.doctor import run_doctor

    if not run_doctor(urls or [], key_file):
        raise typer.Exit(1)
