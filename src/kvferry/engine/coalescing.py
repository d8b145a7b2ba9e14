"""Delivers the tokens of several steps together when the host cannot keep up with the GPU.

Writing a token to its stream takes about as much Python time as planning its step, and the two
share the GIL. Writing several tokens at once takes little longer than writing one.
"""

from collections.abc import Callable

from kvferry.engine.request import Output, Token

_MAX_STEPS = 4


class OutputCoalescer:
    def __init__(self, emit: Callable[[list[Output]], object]) -> None:
        self._emit = emit
        self._pending: list[Output] = []
        self._num_steps = 0

    def post(self, outputs: list[Output], *, may_delay: bool) -> None:
        """Deliver outputs in order. With `may_delay`, mid-answer tokens may await a later call."""
        self._pending += outputs
        self._num_steps += bool(outputs)
        if may_delay and self._num_steps < _MAX_STEPS and all(map(_can_wait, outputs)):
            return
        pending, self._pending, self._num_steps = self._pending, [], 0
        if pending:
            self._emit(pending)


def _can_wait(output: Output) -> bool:
    return isinstance(output, Token) and not (output.is_first or output.finish_reason)
