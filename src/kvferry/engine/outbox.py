"""Gathers the tokens of a few steps into one delivery while the GPU waits for the host.

Writing a token to its stream takes as much of the interpreter's time as planning its step, and
the two share one GIL. Writing several tokens at once takes little more than writing one.
"""

from collections.abc import Callable

from kvferry.engine.request import Output, Token

_MAX_STEPS = 4


class Outbox:
    def __init__(self, emit: Callable[[list[Output]], object]) -> None:
        self._emit = emit
        self._held: list[Output] = []
        self._num_steps = 0

    def post(self, outputs: list[Output], *, may_hold: bool) -> None:
        """Only tokens in the middle of an answer are held, and only until a later `post`."""
        self._held += outputs
        self._num_steps += bool(outputs)
        if may_hold and self._num_steps < _MAX_STEPS and all(map(_can_wait, outputs)):
            return
        held, self._held, self._num_steps = self._held, [], 0
        if held:
            self._emit(held)


def _can_wait(output: Output) -> bool:
    return isinstance(output, Token) and not (output.is_first or output.finish_reason)
