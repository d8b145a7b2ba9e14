"""Directs each attention call and each mixer of a forward pass to its pages."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from kvferry.engine.model.batch import DeviceBatch, LayerPages, locate_layers
from kvferry.engine.model.hooks import ScoreParams
from kvferry.engine.model.recurrent import MixerCall, StatePages
from kvferry.engine.model.structure import Structure
from kvferry.memory import Device, KVMemory


class Kernels(Protocol):
    """One device's attention over one batch."""

    def attend(
        self, layer: LayerPages, query: Tensor, key: Tensor, value: Tensor, scores: ScoreParams
    ) -> Tensor:
        """Write the new KV to its pages, then attend over them. For shapes, see `Context`."""


def kernels_for(device: Device) -> Callable[[DeviceBatch], Kernels]:
    """Import the device's kernels only now, because torch's CPU build comes without Triton."""
    if device.is_cuda:
        from kvferry.engine.model.cuda.attention import CudaKernels

        return CudaKernels
    from kvferry.engine.model.cpu.attention import CpuKernels

    return CpuKernels


class Places:
    """The addresses of each layer's KV and state, which are the same in every step."""

    def __init__(self, structure: Structure, memory: KVMemory) -> None:
        layers = locate_layers(memory)
        self.kernels = kernels_for(memory.device)
        self.layers_by_call = [layers[call.layer] for call in structure.attention_calls]
        self.num_calls = len(structure.attention_calls) + len(structure.mixers)
        self.states: dict[tuple[int, str], tuple[int, int, int]] = {}
        """Maps (layer, role) to the layer group, the address in page 0, and the page stride."""
        for number, layout in enumerate(memory.layouts):
            group = layout.group
            names = [(layer, each.role) for layer in group.layers for each in group.all_buffers]
            for name, base in zip(names, layout.bases, strict=True) if group.state else ():
                self.states[name] = number, base, layout.page_stride


class PagedContext:
    """The `Context` of one step."""

    def __init__(self, places: Places, batch: DeviceBatch) -> None:
        self._places, self._batch = places, batch
        self._layers = iter(places.layers_by_call)
        self._calls_left = places.num_calls
        self._kernels = places.kernels(batch)
        self._state_pages: dict[int, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: ScoreParams) -> Tensor:
        query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
        self._calls_left -= 1
        return self._kernels.attend(next(self._layers), query, key, value, scores)

    def mix(self, call: MixerCall) -> Tensor:
        self._calls_left -= 1
        if not (spans := self._batch.prefill_spans):
            return self._decode(call, slice(None))
        parts = [self._prefill(call, span) for span in spans]
        output = parts[0].new_empty(1, len(self._batch.token_ids), *parts[0].shape[2:])
        for span, part in zip(spans, parts, strict=True):
            output[:, span] = part
        if len(decoding := self._batch.decode_tiles[:, 0]):
            output[:, decoding] = self._decode(call, decoding)
        return output

    def tokens_still_needed(self) -> Tensor | None:
        return None if self._calls_left else self._batch.wanted

    def _prefill(self, call: MixerCall, span: slice) -> Tensor:
        first = slice(span.start, span.start + 1)
        return call.run(lambda x: x[:, span], self._states(call, first))

    def _decode(self, call: MixerCall, tokens: Tensor | slice) -> Tensor:
        output = call.run(lambda x: x[0, tokens].unsqueeze(1), self._states(call, tokens))
        return output.transpose(0, 1)

    def _states(self, call: MixerCall, tokens: Tensor | slice) -> list[StatePages]:
        """The state pages of the sequences that these tokens belong to."""
        states = []
        for state in call.mixer.states:
            group, base, page_stride = self._places.states[call.mixer.layer, state.role]
            if group not in self._state_pages:
                self._state_pages[group] = self._batch.pages[self._batch.table_starts + group]
            states.append(StatePages(state, base, page_stride, self._state_pages[group][tokens]))
        return states
