"""Ranks of a pretend engine that keep their KV in a store."""

import torch

from kvferry.handoff import Prompt
from kvferry.store import KVStore
from tests.handoff.hybrid import HybridRank
from tests.handoff.ranks import GUARD

FULL_ATTENTION = {"layers": range(1, 3)}
"""Options that leave out the window and the state, which lie in the other layers."""


def prompt(num_tokens, **scope):
    return Prompt([token * 7 % 1000 for token in range(num_tokens)], **scope)


def objects(folder):
    """The files of KV in a directory's store, in the order of their tokens."""
    return sorted(folder.rglob("*of*[0-9]"), key=lambda file: int(file.name.split("-")[2]))


class StoreRank(HybridRank):
    def __init__(self, location, model_id="model", num_pages=64, **options):
        self._place = location, model_id
        super().__init__(num_pages=num_pages, **options)

    def _start(self, _, options):
        self.reset()
        self.store = KVStore(self._place[0], self.memory, self._place[1], **options)

    def start_save(self, saved):
        length = len(saved.tokens)
        self.reset()
        pages = self.allocate(length)
        for view, where, values in self._places(pages, length, 0, length, 0):
            view[where] = values
        if self.device.is_cuda:
            torch.cuda.synchronize()
        return self.store.save(saved, pages)

    def save(self, saved):
        return self.start_save(saved).result()

    def find(self, wanted, **options):
        hit = self.store.find(wanted, **options).result()
        return hit.num_tokens if hit else 0

    def load(self, wanted, start=0, hit=None):
        """How many tokens it got, having checked every byte of them."""
        if not (hit := hit or self.store.find(wanted, start).result()):
            return 0
        self.reset()
        if self.device.is_cuda:
            torch.cuda.synchronize()
        pages = self.allocate(hit.num_tokens)
        end = self.store.load(wanted, hit, pages, start).result()
        for view, where, values in (
            self._places(pages, hit.num_tokens, start, end, 0) if end else ()
        ):
            assert torch.equal(view[where], values)
        if end == hit.num_tokens:
            assert self.written_bytes() == self.size_bytes(end, start), "other rows were written"
        return end

    @property
    def misses(self):
        return {cause: count for cause, count in self.store.stats().misses.items() if count}

    @property
    def is_untouched(self):
        return all((each.view(torch.int32) == GUARD).all() for each in self.buffers.values())

    def close(self):
        self.store.close()
        for pool in self.pools:
            pool.close()
