"""Runs the scheduler's steps: a forward pass over the pages, then sampling."""

import ctypes
import logging

import torch
from msgspec.structs import replace

from kvferry.engine.model.batch import DeviceBatch, PackedBatch, Shape, pageless_step
from kvferry.engine.model.cuda.graphs import Graphs, decode_shapes, prefill_shapes
from kvferry.engine.model.launched_step import LaunchedStep, select_features
from kvferry.engine.model.loading import Model, running_on
from kvferry.engine.model.paged import PagedContext, Places
from kvferry.engine.model.scoring import Scorer
from kvferry.engine.step import Draw, Sample, SamplingParams, Step
from kvferry.memory import KVMemory

_log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


class ModelRunner:
    """A model together with the memory for its KV. Only one thread may use it at a time.

    The constructor warms up with steps of up to `max_step_tokens` and captures the CUDA graphs,
    without touching any page. Other threads may use the GPU meanwhile, but CUDA forbids them to
    synchronize the whole device during a capture.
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
        self._graphs: list[Graphs] = []
        self._num_drawn = 0
        with running_on(self._model.device):
            self._drawn = torch.zeros(max_batch_size, dtype=torch.int64, device=str(model.device))
            if not model.device.is_cuda:
                self._warm_up(2, 1)
                _keep_freed_memory()
                return
            self._warm_up(min(max_step_tokens, self._max_model_len), max_batch_size)
            has_graphs = self._capture(memory, decode_shapes(max_batch_size), "decoding")
            # A mixer is called once for each prefilling sequence, and a graph cannot vary that.
            if has_graphs and not model.facts.structure.mixers:
                self._capture(memory, prefill_shapes(max_batch_size, max_step_tokens), "prefilling")

    def launch(self, step: Step) -> LaunchedStep:
        """Start the step's forward pass. On a GPU the work is queued on the current stream."""
        with running_on(self._model.device):
            features, scorer = self._features(step)
        return LaunchedStep(step, features, scorer, self._model, self._keep_drawn)

    def run(self, step: Step) -> list[Sample]:
        """Run the whole step, wait for it, and return its samples."""
        (launched := self.launch(step)).draw()
        return list(launched.result().samples)

    def logits(self, step: Step) -> torch.Tensor:
        """Run the forward pass, and return [num_draws, vocab_size], valid until the next step."""
        with running_on(self._model.device):
            features, _ = self._features(step)
            return self._model.head(
                select_features(features, [draw.sequence_index for draw in step.draws])
            )

    def _features(self, step: Step) -> tuple[torch.Tensor, Scorer | None]:
        """Run the forward pass. Return each sequence's features, and the scorer."""
        parts, scorer = [], None
        if len(step.counts) or not step.handed:
            self._check_step(step)
            graphs = next((each for each in self._graphs if each.can_run(step)), None)
            parts.append(graphs.run(step) if graphs else self._run_eagerly(step))
        if step.scorings:
            parts[0], scored = parts[0].tensor_split([len(step.counts)])
            # Memory is set aside for `max_batch_size` tokens' logits, so score that many at once.
            scorer = Scorer(step.scorings, scored, self._model.head, len(self._drawn))
        if step.handed:
            like = self._example_features
            if any(len(each.features) != like.nbytes for each in step.handed):
                raise ValueError(f"a hand-off must bring {like.nbytes} bytes of features")
            data = bytearray().join(each.features for each in step.handed)
            rows = torch.frombuffer(data, dtype=like.dtype).view(len(step.handed), -1)
            parts.append(rows.to(like.device, non_blocking=True))
        return parts[0] if len(parts) == 1 else torch.cat(parts), scorer

    def _run_eagerly(self, step: Step) -> torch.Tensor:
        packed = PackedBatch.of(step, self._tokens_per_page)
        buffer = packed.buffer.pin_memory() if self._model.device.is_cuda else packed.buffer
        return self._forward(packed.view(buffer.to(str(self._model.device), non_blocking=True)))

    def _forward(self, batch: DeviceBatch) -> torch.Tensor:
        ids = batch.token_ids
        ids = torch.where(ids < 0, self._drawn[(~ids).clamp_(min=0)], ids)
        context = PagedContext(self._places, batch)
        return self._model.forward(ids, batch.positions, batch.wanted, context)

    def _keep_drawn(self, tokens: torch.Tensor) -> None:
        """Keep the drawn tokens on the device, where a step that is launched ahead reads them.

        Only a step with forks has more draws than fit here, and the next step always waits for it.
        """
        self._num_drawn = min(len(tokens), len(self._drawn))
        self._drawn[: self._num_drawn] = tokens[: self._num_drawn]

    def _warm_up(self, num_tokens: int, max_draws: int) -> None:
        """Run steps of many sizes, since each size may compile or load other kernels."""
        for halvings in range(num_tokens.bit_length()):
            features = self._run_eagerly(
                pageless_step([num_tokens >> halvings, 1], self._num_groups)
            )
        self._example_features = features[0].clone()
        for halvings in range(max_draws.bit_length()):
            self._model.head(features[:1].repeat(max_draws >> halvings, 1))
        draws = (
            Draw(0, SamplingParams(top_p=0.5, logprobs=1), banned=[0]),
            Draw(0, SamplingParams()),
        )
        self.run(replace(pageless_step([1, 1], self._num_groups), draws=draws, exports=(1,)))

    def _capture(self, memory: KVMemory, shapes: list[Shape], work: str) -> bool:
        try:
            self._graphs.append(Graphs(self._forward, memory, shapes, self._max_model_len))
        except RuntimeError as error:  # the model's own code waits for the GPU, as some experts do
            reason = str(error.__context__ or error).partition("\n")[0]
            _log.warning("%s without CUDA graphs, which is slower: %s", work, reason)
            return False
        return True

    def _check_step(self, step: Step) -> None:
        """Check on the host. On a GPU, a bad index would fail every request without saying why."""
        if not len(step.counts) or step.counts.min() < 1 or step.starts.min() < 0:
            raise ValueError("a step needs sequences, each with a start and a new token")
        if step.counts.sum() != len(step.token_ids):
            raise ValueError(f"counts add up to {step.counts.sum()}, not {len(step.token_ids)}")
        vocab_size = self._model.facts.vocab_size
        if step.token_ids.min() < -self._num_drawn or step.token_ids.max() >= vocab_size:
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
    """Stop glibc from unmapping each layer's activations, only to fault pages in for the next."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
    mallopt(_M_TRIM_THRESHOLD, 256 << 20)
