"""Runs a recurrent mixer on state that is kept in pages.

A mixer knows nothing of packed sequences, and would carry one sequence's state into the next. So it
is called once for each sequence with several new tokens, and once for all those with one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from kvferry.engine.model.structure import Mixer, StateTensor


class StatePages(NamedTuple):
    """Where one state tensor is for some sequences: sequence `i` has it at the byte address below.

        base + pages[i] * page_stride

    `NO_PAGE` reads as zeros, and is not written.
    """

    state: StateTensor
    base: int
    page_stride: int
    pages: Tensor

    def read(self) -> Tensor:
        shape, dtype = (len(self.pages), *self.state.shape), getattr(torch, self.state.dtype)
        tensor = torch.empty(shape, dtype=dtype, device=self.pages.device)
        self._move(tensor, to_pages=False)
        return tensor

    def write(self, tensor: Tensor) -> None:
        self._move(tensor.to(getattr(torch, self.state.dtype)).contiguous(), to_pages=True)

    def clone(self) -> "StatePages":
        """Copy nothing. A mixer clones its state only for a history that kvferry does not keep."""
        return self

    def _move(self, tensor: Tensor, to_pages: bool) -> None:
        if tensor.is_cuda:
            from kvferry.engine.model.cuda.state import move_state
        else:
            from kvferry.engine.model.cpu.state import move_state
        rows = tensor.view(len(self.pages), math.prod(self.state.shape))
        move_state(rows, self.base, self.page_stride, self.pages, to_pages)


class _PagedLayer(LinearAttentionLayer):  # type: ignore[misc]
    def update_recurrent_state(self, recurrent_states: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(recurrent_states, StatePages):  # a fused kernel has updated it in place
            return recurrent_states
        return super().update_recurrent_state(recurrent_states, *args, **kwargs)


class MixerCall:
    """The arguments with which a layer called its mixer, for all the tokens of a step."""

    def __init__(
        self,
        mixer: Mixer,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        takes_pages: bool,
    ) -> None:
        """`takes_pages` means that a fused kernel updates the recurrent state in its pages."""
        self.mixer = mixer
        self._forward = forward
        self._num_positional = len(args)
        self._arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        self._takes_pages = takes_pages
        self._other_outputs: tuple[Any, ...] | None = None
        self.input: Tensor = next(x for x in self._arguments.values() if isinstance(x, Tensor))

    def run(
        self, select: Callable[[Tensor], Tensor], states: Sequence[StatePages] | None
    ) -> Tensor:
        """Run the mixer on some tokens, starting from `states` and updating them.

        `select` picks the tokens out of each argument of shape [1, num_tokens, ...]. If `states` is
        None, the tokens start a sequence and their state is not kept.
        """
        tokens = self.input.shape[:2]
        arguments = {
            name: select(each) if isinstance(each, Tensor) and each.shape[:2] == tokens else each
            for name, each in self._arguments.items()
        }
        values = [self._value_of(each) for each in states or ()]
        if states is not None:
            layers = [_layer(states, values)] * (self.mixer.layer + 1)
            arguments[self.mixer.cache_argument] = Cache(layers=layers)
        args = [arguments.pop(index) for index in range(self._num_positional)]
        output = self._forward(*args, **arguments)
        for pages, value in zip(states or (), values, strict=True):
            if isinstance(value, Tensor):
                pages.write(value)
        if isinstance(output, tuple):
            output, self._other_outputs = output[0], output[1:]
        assert isinstance(output, Tensor)
        return output

    def like_original(self, output: Tensor) -> Any:
        """Wrap `output` in a tuple if the mixer's own `forward` returns one."""
        return output if self._other_outputs is None else (output, *self._other_outputs)

    def _value_of(self, pages: StatePages) -> Tensor | StatePages:
        return pages if self._takes_pages and pages.state.kind == "recurrent" else pages.read()


def _layer(states: Sequence[StatePages], values: list[Tensor | StatePages]) -> Any:
    """Build a layer of transformers' cache. It always has a previous state, zeros at the start."""
    count = 1 + max(pages.state.index for pages in states)
    layer = _PagedLayer(number_of_states=count)
    layer.has_previous_state = dict.fromkeys(range(count), True)
    for (state, *_), value in zip(states, values, strict=True):
        getattr(layer, f"{state.kind}_states")[state.index] = value
        getattr(layer, f"is_{state.kind}_states_initialized")[state.index] = True
        if state.kind == "conv":
            layer.conv_kernel_size[state.index] = state.shape[-1]
    return layer
