"""`kvferry bench`: each benchmark measures kvferry beside a hardware limit or a peer."""

import typer

from kvferry.cli.bench import library, servers
from kvferry.serve.logs import configure_logging

app = typer.Typer(
    help="Measure kvferry beside a limit or a peer.", no_args_is_help=True, rich_markup_mode=None
)
app.command()(library.transfer)
app.command()(library.handoff)
app.command()(library.cache)
app.command()(servers.serve)
app.command()(library.routing)
app.command()(library.step)
app.command()(servers.connector)
app.command()(library.store)
app.command()(servers.restart)
app.command()(servers.api)


@app.callback()
def _log_progress() -> None:
    configure_logging("bench")
