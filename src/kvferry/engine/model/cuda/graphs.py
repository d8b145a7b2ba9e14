"""CUDA graphs of the decode step, which would otherwise wait on Python to launch its kernels."""

import bisect
from collections.abc import Callable

import numpy as np
import torch

from kvferry.engine.model.batch import Batch, PackedBatch, pad_step, pageless_step
from kvferry.engine.step import Step
from kvferry.memory import KVMemory

_MAX_GRAPH_BATCH = 512


class DecodeGraphs:
    """One graph for each of some batch sizes; a step is padded to the next of them.

    All read one input buffer and write one output buffer. Pools never move, so the graphs stay
    valid as those grow and shrink.
    """

    def __init__(
        self,
        forward: Callable[[Batch], torch.Tensor],
        memory: KVMemory,
        max_batch_size: int,
        max_model_len: int,
    ) -> None:
        largest = min(max_batch_size, _MAX_GRAPH_BATCH)
        steps = (1, 2, 4, *range(8, 64, 8), *range(64, largest, 32))
        self._sizes = [size for size in steps if size < largest] + [largest]
        self._tokens_per_page = memory.layouts[0].tokens_per_page
        num_groups, device = len(memory.layouts), str(memory.device)
        batches = {size: self._pack(pageless_step([1] * size, num_groups)) for size in self._sizes}
        max_pages = largest * num_groups * -(-max_model_len // self._tokens_per_page)
        self._input = batches[largest].buffer.new_empty(
            len(batches[largest].buffer) + max_pages, device=device
        )

        # Largest first, so that the others fit in the memory that it leaves in the shared pool.
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size, packed in reversed(batches.items()):
                self._upload(packed)
                batch = packed.view(self._input)
                logits = forward(batch)  # compiling and allocating workspaces cannot be captured
                if size == largest:
                    self._logits = torch.empty_like(logits)
                graph = self._graphs[size] = torch.cuda.CUDAGraph()
                # In the default mode, another thread's allocation or wait would end the capture.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._logits[:size] = forward(batch)
                finally:
                    graph.capture_end()
        stream.synchronize()

    def can_run(self, step: Step) -> bool:
        return len(step.token_ids) == len(step.counts) <= self._sizes[-1]

    def run(self, step: Step) -> torch.Tensor:
        """Every sequence's logits, valid until the next call."""
        size = self._sizes[bisect.bisect_left(self._sizes, len(step.counts))]
        self._upload(self._pack(pad_step(step, size)))
        self._graphs[size].replay()
        return self._logits[: len(step.counts)]

    def _pack(self, step: Step) -> PackedBatch:
        return PackedBatch.of(step, np.arange(len(step.counts)), self._tokens_per_page)

    def _upload(self, packed: PackedBatch) -> None:
        self._input[: len(packed.buffer)].copy_(packed.buffer, non_blocking=True)
