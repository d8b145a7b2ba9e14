"""`kvferry bench`: each benchmark measures kvferry beside a limit or a peer."""

import typer

from kvferry.cli import (
    bench_api,
    bench_cache,
    bench_connector,
    bench_restart,
    bench_serve,
    bench_step,
    bench_store,
    bench_transfer,
)

app = typer.Typer(
    help="Measure kvferry beside a limit or a peer.", no_args_is_help=True, rich_markup_mode=None
)
app.command()(bench_transfer.transfer)
app.command()(bench_transfer.handoff)
app.command()(bench_cache.cache)
app.command()(bench_serve.serve)
app.command()(bench_serve.routing)
app.command()(bench_step.step)
app.command()(bench_connector.connector)
app.command()(bench_store.store)
app.command()(bench_restart.restart)
app.command()(bench_api.api)
