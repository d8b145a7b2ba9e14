"""Show what each worker is doing while a deployment starts."""

import time
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from kvferry.serve.api import WorkerStatus

# A log needs no word of a start that fails at once, beside the error itself.
_QUIET_STAGES = ("", "starting", "importing torch", "reading the model's config", "serving")


class StartProgress:
    """A spinner on a terminal, else one line for each stage."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._spinner = self._console.status("starting")
        self._shown: set[tuple[str, str]] = set()
        self._started_at = time.monotonic()

    def __enter__(self) -> "StartProgress":
        if self._console.is_terminal:
            self._spinner.start()
        return self

    def __exit__(self, *details: object) -> None:
        self.finish()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    def update(self, workers: "list[WorkerStatus]") -> None:
        if self._console.is_terminal:
            stages = ", ".join(f"{one.role}: {one.stage or 'starting'}" for one in workers)
            self._spinner.update(Text(f"{self.seconds:.0f} s  {stages}"))
            return
        for worker in workers:
            if worker.stage not in _QUIET_STAGES and (worker.url, worker.stage) not in self._shown:
                self._shown.add((worker.url, worker.stage))
                self._console.print(f"{worker.role}[{worker.pid}]: {worker.stage}")

    def finish(self) -> None:
        if self._console.is_terminal:
            self._spinner.stop()
