"""`kvferry bench`: each benchmark measures kvferry beside a limit or a peer."""

import typer

app = typer.Typer(
    help="Measure kvferry beside a limit or a peer.", no_args_is_help=True, rich_markup_mode=None
)
