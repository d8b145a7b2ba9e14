"""A cache's full page is summed once, however often it is sent, and is still verified each time."""

from contextlib import ExitStack

import pytest
import torch

from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.handoff import Cause, Prompt, Receipt, Transceiver
from kvferry.memory.copier import Copier
from tests.handoff.ranks import kv_values
from tests.remote import eventually

pytestmark = pytest.mark.usefixtures("small_probe")

SHAPE = {"layers": range(1), "head_dim": 2048}
PAGE_BYTES = 2 * 2 * 16 * 2048 * 4
NUM_PAGES = 4


class Prefill:
    """An engine on a cache manager. The KV of tokens from `1000 * seed` on is that of `seed`."""

    def __init__(self, stack, group):
        config = CacheConfig(size_bytes=NUM_PAGES * PAGE_BYTES)
        self.cache = stack.enter_context(KVCacheManager([group], config, "cpu"))
        self.tx = stack.enter_context(Transceiver(self.cache.memory, "model"))
        words = self.cache.pools[0].tensor()[: NUM_PAGES * PAGE_BYTES].view(torch.int32)
        self.kv = words.view(NUM_PAGES, 2, 2, 16, 2048)
        self.summed_tokens = 0

    def send(self, receivers, num_tokens, seed=0, start=0, ends=(), meddle=None):
        """Returns how it ended on the first receiver, and how many tokens the source summed."""
        cache, tokens = self.cache, range(1000 * seed, 1000 * seed + num_tokens)
        sequence = Sequence(tokens)
        assert cache.prepare_context(sequence)
        [self.pages] = cache.pages(sequence)
        new = torch.arange(sequence.num_cached, num_tokens)
        for buffer in range(2):
            values = kv_values(0, buffer, range(2), new.numpy(), 2048, seed).transpose(0, 1)
            self.kv[torch.tensor(self.pages).long()[new // 16], buffer, :, new % 16] = values
        cache.commit(sequence, num_tokens)
        cache.pin(sequence)
        if meddle is not None:
            meddle()
        self.summed_tokens, ticket = 0, self.tx.issue(Prompt(tokens))
        offer = self.tx.offer(ticket)
        for end in (*ends, num_tokens):
            self.tx.publish(offer, cache.pages(sequence), end)
        intakes = [each.tx.expect(ticket, Prompt(tokens)) for each in receivers]
        for each, intake in zip(receivers, intakes, strict=True):
            each.sequences[intake] = each.allocate(num_tokens), num_tokens, seed
            each.receive(intake, start)
        for each, intake in zip(receivers, intakes, strict=True):
            outcome = each.outcome(intake)
            assert not isinstance(outcome, Receipt) or each.holds(intake, start)
            each.reset()
        eventually(lambda: offer in self.tx.poll().released)
        cache.unpin(sequence)
        cache.free_resources(sequence)
        return getattr(outcome, "cause", Receipt), self.summed_tokens


@pytest.fixture
def receivers(rank):
    return [rank(num_pages=4, **SHAPE)]


@pytest.fixture
def prefill(receivers, monkeypatch):
    run_sums = Copier.run_sums

    def count(copier, rows):
        engine.summed_tokens += int(rows.num_tokens.sum())
        return run_sums(copier, rows)

    with ExitStack() as stack:
        engine = Prefill(stack, receivers[0].memory.layouts[0].group)
        monkeypatch.setattr(Copier, "run_sums", count)
        yield engine


def test_only_pages_that_were_never_sent_whole_are_summed(prefill, receivers, rank):
    halves = [
        rank(heads=range(n, n + 1), rank=n, num_ranks=2, tokens_per_page=24, num_pages=3, **SHAPE)
        for n in range(2)
    ]
    assert prefill.send(receivers, 40) == (Receipt, 40)
    assert prefill.send(receivers, 40) == (Receipt, 8)
    assert prefill.send(receivers, 40, start=21) == (Receipt, 8)
    assert prefill.send(halves, 40, start=5) == (Receipt, 8)
    assert prefill.send(receivers, 40, ends=[20]) == (Receipt, 16 + 8)  # one page comes in parts
    assert prefill.send(receivers, 49) == (Receipt, 16 + 1)
    assert prefill.send(receivers, 50, ends=[16, 32]) == (Receipt, 2)


def test_damage_to_a_page_whose_sums_were_kept_is_caught(prefill, receivers):
    def flip_a_bit():
        prefill.kv[prefill.pages[1], 1, 0, 9, 77] ^= 1

    assert prefill.send(receivers, 40) == (Receipt, 40)
    assert prefill.send(receivers, 40, meddle=flip_a_bit) == (Cause.CORRUPT, 8)
    assert prefill.send(receivers, 40, meddle=flip_a_bit) == (Receipt, 8)


def test_a_page_that_is_recycled_gets_new_sums(prefill, receivers):
    for seed in (0, 1, 0):  # each prompt fills the cache, and so evicts the one before
        assert prefill.send(receivers, 64, seed) == (Receipt, 64)


def test_sums_that_no_receiver_has_confirmed_are_not_kept(prefill, receivers, rank):
    stranger = rank(model_id="another", num_pages=4, **SHAPE)
    assert prefill.send([stranger], 40)[0] is Cause.MISMATCH
    assert prefill.send(receivers, 40) == (Receipt, 40)
