"""Pages for the model's tests, in the most awkward arrangement that a cache manager may produce."""

import contextlib
import os
from importlib.metadata import version

import numpy as np
import pytest
import torch

from kvferry.engine.step import Step
from kvferry.memory import NO_PAGE, KVMemory, granularity, make_pool

in_the_interpreter = pytest.mark.skipif(
    not os.environ.get("TRITON_INTERPRET") or version("triton").startswith("3.6."),
    reason="needs Triton's interpreter, which in 3.6 cannot loop under NumPy 2.4",
)


class ScatteredPages(contextlib.ExitStack):
    """Real pools full of NaN, in which each sequence owns shuffled pages.

    With `first_page`, the pages before that one are mapped but never used.
    """

    def __init__(self, groups, device, tokens_per_page, num_sequences, max_length, first_page=0):
        super().__init__()
        width = -(-max_length // tokens_per_page)
        num_pages = first_page + num_sequences * width
        chunk_size = granularity(device) * (64 if first_page else 1)
        self.pools, self.tables = [], []
        for seed, group in enumerate(groups):
            num_chunks = -(-num_pages * group.page_bytes(tokens_per_page) // chunk_size)
            pool = self.enter_context(make_pool(device, num_chunks * chunk_size, chunk_size))
            pool.resize(num_chunks)
            pool.tensor()[: pool.size_bytes].fill_(0xFF)
            self.pools.append(pool)
            order = np.random.default_rng(seed).permutation(num_sequences * width)
            table = first_page + order.astype(np.int32).reshape(num_sequences, width)
            self.tables.append(table[:, :1] if group.state else table)
        self.memory = KVMemory.from_pools(groups, self.pools, tokens_per_page)

    def step(self, spans, token_ids=None, draws=()):
        """`spans` maps sequences to (start, end). Pages behind a window are taken away."""
        starts, ends = np.array(list(spans.values()), np.int32).T
        for sequence, (start, _) in spans.items():
            self._spoil_behind_window(sequence, start)
            if not start:
                self._clear_state(sequence)
        return Step(
            token_ids=np.array(token_ids or [0] * (ends - starts).sum(), np.int32),
            starts=starts,
            counts=ends - starts,
            page_tables=tuple(table[list(spans)] for table in self.tables),
            draws=tuple(draws),
        )

    def buffers(self, index, layers=None):
        """One group's buffers as bytes, each [page, head, token, byte]."""
        group = self.memory.layouts[index].group
        return [
            self.memory.tensor(layer, buffer.role).view(torch.uint8)
            for layer in layers or group.layers
            for buffer in group.all_buffers
        ]

    def is_untouched(self, index, layers=None):
        return all(buffer.min() == 0xFF for buffer in self.buffers(index, layers))

    def _clear_state(self, sequence):
        for index, layout in enumerate(self.memory.layouts):
            for buffer in self.buffers(index) if layout.group.state else ():
                buffer[self.tables[index][sequence, 0]] = 0

    def _spoil_behind_window(self, sequence, start):
        for index, layout in enumerate(self.memory.layouts):
            group, size, table = layout.group, layout.tokens_per_page, self.tables[index][sequence]
            if group.window is None:
                continue
            hidden = np.arange(group.sink_tokens, start - group.window + 1)
            hidden = hidden[table[hidden // size] != NO_PAGE]
            pages = torch.from_numpy(table[hidden // size]).long()
            for buffer in self.buffers(index):
                buffer[pages, :, torch.from_numpy(hidden % size)] = 0xFF
            table[-(-group.sink_tokens // size) : max(start - group.window + 1, 0) // size] = (
                NO_PAGE
            )
