"""Runs the scheduler's steps: a forward pass over the pages, then sampling."""

import ctypes
import logging

import numpy as np
import torch
from msgspec.structs import replace

from kvferry.engine.model.batch import Batch, PackedBatch, pageless_step
from kvferry.engine.model.cuda.graphs import DecodeGraphs
from kvferry.engine.model.loading import Model, running_on
from kvferry.engine.model.paged import PagedContext, Places
from kvferry.engine.sampling import sample
from kvferry.engine.step import Draw, Sample, SamplingParams, Step
from kvferry.memory import KVMemory

_log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


class ModelRunner:
    """A model joined to the memory that holds its KV. One thread may use it at a time.

    Making one runs steps of up to `max_step_tokens` and captures the graphs, but touches no page.
    Meanwhile other threads may use the GPU, but CUDA forbids them to wait for the whole device.
    """

    def __init__(
        self,
        model: Model,
        memory: KVMemory,
        *,
        max_batch_size: int,
        max_model_len: int,
        max_step_tokens: int = 64,
    ) -> None:
        _check_memory(model, memory)
        self._model = model
        self._max_model_len = min(max_model_len, model.facts.max_length)
        self._tokens_per_page = memory.layouts[0].tokens_per_page
        self._num_groups = len(memory.layouts)
        self._places = Places(model.facts.structure, memory)
        self._graphs: DecodeGraphs | None = None
        with running_on(self._model.device):
            if model.device.is_cuda:
                self._warm_up(min(max_step_tokens, self._max_model_len))
                self._capture_graphs(memory, max_batch_size)
            else:
                self._warm_up(2)
                _keep_freed_memory()

    def run(self, step: Step) -> list[Sample]:
        """Write the step's KV and answer its draws.

        On a GPU the work goes to the current stream, and is waited for only if there are draws.
        """
        logits = self.logits(step)
        if not step.draws:
            return []
        positions = (step.starts + step.counts)[[draw.row for draw in step.draws]]
        with running_on(self._model.device):
            return sample(logits, step.draws, positions.tolist())

    def logits(self, step: Step) -> torch.Tensor:
        """Write the step's KV. Returns [num_draws, vocab_size], valid until the next step."""
        self._check_step(step)
        rows = [draw.row for draw in step.draws]
        with running_on(self._model.device):
            if self._graphs is None or not self._graphs.can_run(step):
                return self._run_eagerly(step, rows)
            logits = self._graphs.run(step)
            if rows == list(range(len(rows))):
                return logits[: len(rows)]
            return logits[torch.tensor(rows).to(logits.device, non_blocking=True)]

    def _run_eagerly(self, step: Step, rows: list[int]) -> torch.Tensor:
        packed = PackedBatch.of(step, np.array(rows, np.int64), self._tokens_per_page)
        buffer = packed.buffer.to(str(self._model.device), non_blocking=True)
        return self._forward(packed.view(buffer))

    def _forward(self, batch: Batch) -> torch.Tensor:
        context = PagedContext(self._places, batch)
        return self._model.forward(batch.token_ids, batch.positions, batch.wanted, context)

    def _warm_up(self, num_tokens: int) -> None:
        """Kernels are compiled or loaded when first used, and cuBLAS has some for each size."""
        for halvings in range(num_tokens.bit_length()):
            step = pageless_step([num_tokens >> halvings, 1], self._num_groups)
            logits = self._run_eagerly(step, [0])
        sample(logits, [Draw(0, SamplingParams(top_p=0.5, logprobs=1), banned=[0])], [0])

    def _capture_graphs(self, memory: KVMemory, max_batch_size: int) -> None:
        try:
            self._graphs = DecodeGraphs(self._forward, memory, max_batch_size, self._max_model_len)
        except RuntimeError as error:  # the model's own code waits for the GPU, as some experts do
            reason = str(error.__context__ or error).partition("\n")[0]
            _log.warning("decoding without CUDA graphs, which is slower: %s", reason)

    def _check_step(self, step: Step) -> None:
        """On a GPU, an index out of range would end every request, and not say why."""
        if not len(step.counts) or step.counts.min() < 1 or step.starts.min() < 0:
            raise ValueError("a step needs sequences, each with a start and a new token")
        if step.counts.sum() != len(step.token_ids):
            raise ValueError(f"counts add up to {step.counts.sum()}, not {len(step.token_ids)}")
        vocab_size = self._model.facts.vocab_size
        if step.token_ids.min() < 0 or step.token_ids.max() >= vocab_size:
            raise ValueError(f"token ids must be from 0 to {vocab_size - 1}")
        length = (step.starts + step.counts).max()
        if length > self._max_model_len:
            raise ValueError(f"{length} tokens is past the limit of {self._max_model_len}")
        num_pages = -(-length // self._tokens_per_page)
        if len(step.page_tables) != self._num_groups or any(
            table.shape[1] < (1 if group.state else num_pages)
            for table, group in zip(step.page_tables, self._model.facts.groups, strict=True)
        ):
            raise ValueError(f"expected {self._num_groups} page tables that span {length} tokens")


def _check_memory(model: Model, memory: KVMemory) -> None:
    groups = tuple(replace(layout.group, sink_tokens=0) for layout in memory.layouts)
    if memory.device != model.device or groups != model.facts.groups:
        raise ValueError(
            f"the model needs {model.facts.groups} on {model.device}, "
            f"not {groups} on {memory.device}"
        )


def _keep_freed_memory() -> None:
    """Or glibc hands each layer's activations back to the kernel, and faults in the next's."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
    mallopt(_M_TRIM_THRESHOLD, 256 << 20)
