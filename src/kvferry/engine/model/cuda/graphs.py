"""Captures steps as CUDA graphs. Without them, all but the largest steps are bound by launches."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from kvferry.engine.model.batch import TILE_TOKENS, DeviceBatch, PackedBatch, Shape, pageless_step
from kvferry.engine.step import Step
from kvferry.memory import KVMemory

_MAX_DECODE_BATCH = 512
_DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, _MAX_DECODE_BATCH, 16))
# In larger steps the GPU takes longer than Python's launches do, except with small models.
_PREFILL_SIZES = (16, 32, *range(64, 1280, 64), *range(1280, 2305, 128))


def decode_shapes(max_batch_size: int) -> list[Shape]:
    """The shapes to capture for steps in which each sequence has one new token."""
    largest = min(max_batch_size, _MAX_DECODE_BATCH)
    sizes = [size for size in _DECODE_SIZES if size < largest] + [largest]
    return [Shape(size, size, size, 0) for size in sizes]


def prefill_shapes(max_batch_size: int, max_step_tokens: int) -> list[Shape]:
    """The shapes to capture for steps in which some sequence has several new tokens."""
    sizes = _PREFILL_SIZES[: bisect.bisect_left(_PREFILL_SIZES, max_step_tokens) + 1]
    shapes = []
    for size in sizes:
        rows = min(size, max_batch_size)
        shapes.append(Shape(size, rows, rows, size // TILE_TOKENS + min(rows, size // 2)))
    return shapes


@contextmanager
def _synchronized_on_exit(stream: torch.cuda.Stream) -> Iterator[None]:
    """Wait for the stream even after a failure, since the tensors that it reads are then freed."""
    try:
        yield
    finally:
        stream.synchronize()


class Graphs:
    """One graph for each of `shapes`, which ascend. A step is padded to the smallest that fits.

    All the graphs read one input tensor and write one output tensor. Pools never move, so the
    graphs stay valid when the pools grow and shrink.
    """

    def __init__(
        self,
        forward: Callable[[DeviceBatch], torch.Tensor],
        memory: KVMemory,
        shapes: list[Shape],
        max_model_len: int,
    ) -> None:
        self._shapes, largest = shapes, shapes[-1]
        self._tokens_per_page = memory.layouts[0].tokens_per_page
        num_groups, device = len(memory.layouts), str(memory.device)
        step = pageless_step([1], num_groups)
        batches = {shape: PackedBatch.of(step, self._tokens_per_page, shape) for shape in shapes}
        max_pages = largest.num_sequences * num_groups * -(-max_model_len // self._tokens_per_page)
        self._input = batches[largest].buffer.new_empty(
            len(batches[largest].buffer) + max_pages + 1, device=device
        )

        # Largest first, so that the others fit in the memory that it leaves in the shared pool.
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _synchronized_on_exit(stream):
            for shape, packed in reversed(batches.items()):
                self._upload(packed)
                batch = packed.view(self._input)
                features = forward(batch)  # compiling and allocating workspaces cannot be captured
                if shape == largest:
                    self._features = torch.empty_like(features)
                graph = self._graphs[shape] = torch.cuda.CUDAGraph()
                # In the default mode, another thread's allocation or wait would end the capture.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._features[: shape.num_sequences] = forward(batch)
                finally:
                    graph.capture_end()
                graph.replay()  # the first replay uploads the graph, which takes milliseconds

    def can_run(self, step: Step) -> bool:
        largest, num_tokens = self._shapes[-1], len(step.token_ids)
        has_tiles = largest.num_prefill_tiles > 0 or num_tokens == len(step.counts)
        fits = num_tokens <= largest.num_tokens and len(step.counts) <= largest.num_sequences
        return has_tiles and fits and not step.scorings

    def run(self, step: Step) -> torch.Tensor:
        """Replay a graph and return every sequence's features, valid until the next call."""
        shape = self._shapes[bisect.bisect_left(self._shapes, (len(step.token_ids),))]
        self._upload(PackedBatch.of(step, self._tokens_per_page, shape))
        self._graphs[shape].replay()
        return self._features[: len(step.counts)]

    def _upload(self, packed: PackedBatch) -> None:
        """Use pinned memory: a large copy from pageable memory waits for the previous step."""
        self._input[: len(packed.buffer)].copy_(packed.buffer.pin_memory(), non_blocking=True)
