"""Show what each worker is doing while a deployment starts."""

import time
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from kvferry.serve.api import WorkerStatus


class StartProgress:
    """Shows a spinner, but only on a terminal. The workers' log has the same information."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._spinner = self._console.status("starting")
        self._started_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._spinner.start()
        return self

    def __exit__(self, *details: object) -> None:
        self.finish()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    def update(self, workers: "list[WorkerStatus]") -> None:
        stages = ", ".join(f"{worker.role}: {worker.stage or 'starting'}" for worker in workers)
        self._spinner.update(Text(f"{self.seconds:.0f} s  {stages}"))

    def finish(self) -> None:
        self._spinner.stop()
