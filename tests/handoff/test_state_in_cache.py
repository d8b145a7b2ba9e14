"""Unequal buffers and recurrent state, handed from one cache manager to another."""

from contextlib import ExitStack

import pytest
import torch

from kvferry.cache import CacheConfig, KVCacheManager, Sequence, SequenceState
from kvferry.handoff import Cause, Prompt, Receipt, Transceiver
from kvferry.memory import record_event
from kvferry.memory.copier import Copier
from tests.handoff.hybrid import layer_groups, places, pool_tensors
from tests.remote import eventually

pytestmark = pytest.mark.usefixtures("small_probe")

GROUPS = layer_groups([0, 1, 2, 3, 5])
STATE_BYTES = 3 * (2 * 3 * 12 + 8 * 37 * 32 + 1200)
TOKEN_BYTES = 2 * 4 * (48 + 32 + 4 + 4) + 144 + 12


class Engine:
    """Every prompt counts up from 0, so a shorter one is a prefix of a longer one."""

    def __init__(self, stack, device, tokens_per_page):
        config = CacheConfig(size_bytes=32 << 20, tokens_per_page=tokens_per_page)
        self.cache = stack.enter_context(KVCacheManager(GROUPS, config, device))
        self.memory = self.cache.memory
        self.tx = stack.enter_context(Transceiver(self.memory, "model"))
        self.tensors = pool_tensors(self.memory)

    def admit(self, num_tokens, **options):
        sequence = Sequence(range(num_tokens))
        assert self.cache.prepare_context(sequence, **options)
        eventually(lambda: self.cache.poll() or sequence.state is SequenceState.ACTIVE)
        return sequence

    def prefill(self, num_tokens):
        sequence = self.admit(num_tokens)
        assert not sequence.num_cached or self.holds(sequence, sequence.num_cached)
        for view, where, values in self._places(sequence, sequence.num_cached, num_tokens):
            view[where] = values
        self.cache.commit(sequence, num_tokens)
        self.cache.pin(sequence)
        return sequence

    def holds(self, sequence, end):
        found = self._places(sequence, 0, end)
        return all(torch.equal(view[where], values) for view, where, values in found)

    def outcome(self, handoff):
        outcomes = {}

        def is_released():
            progress = self.tx.poll()
            outcomes.update(progress.received | progress.sent | progress.failed)
            return handoff in progress.released

        eventually(is_released)
        return outcomes[handoff]

    def _places(self, sequence, start, end):
        return places(self.memory, self.tensors, self.cache.pages(sequence), end, start, end, 0)


def send(prefill, decode, sent):
    """Decode has one token more than it is sent, which it would run next."""
    prompt, device = Prompt(range(len(sent))), prefill.memory.device
    offer = prefill.tx.offer(ticket := prefill.tx.issue(prompt))
    prefill.tx.publish(offer, prefill.cache.pages(sent), len(sent), record_event(device))
    intake, sequence = decode.tx.expect(ticket, prompt), decode.admit(len(sent) + 1, handoff=True)
    pages = decode.cache.pages(sequence)
    decode.tx.receive(intake, pages, sequence.num_cached, record_event(device))
    outcome = decode.outcome(intake)
    if isinstance(outcome, Receipt):
        decode.cache.unpin(sequence)
        decode.cache.commit(sequence, len(sent))
        assert decode.holds(sequence, len(sent))
    assert type(prefill.outcome(offer)) is type(outcome)
    decode.cache.free_resources(sequence)
    return outcome


@pytest.fixture
def engines(device):
    with ExitStack() as stack:
        yield Engine(stack, device, 16), Engine(stack, device, 8)


@pytest.fixture
def summed(monkeypatch):
    """The size of each stretch of rows that a source has summed."""
    sizes, run_sums = [], Copier.run_sums
    monkeypatch.setattr(
        Copier, "run_sums", lambda self, rows: sizes.append(rows.size_bytes) or run_sums(self, rows)
    )
    return sizes


def test_a_later_turn_brings_only_its_new_tokens_and_the_whole_state(engines):
    prefill, decode = engines
    for num_tokens, num_new in [(40, 40), (70, 30), (70, 0)]:
        receipt = send(prefill, decode, sequence := prefill.prefill(num_tokens))
        assert receipt.num_tokens == num_new
        assert receipt.size_bytes == receipt.num_tokens * TOKEN_BYTES + STATE_BYTES
        prefill.cache.free_resources(sequence)


def test_pages_keep_the_sums_of_every_buffer_but_state_is_summed_each_time(engines, summed):
    prefill, decode = engines
    sequence = prefill.prefill(32)
    for num_summed in (32, 0):
        summed.clear()
        decode.cache.clear()
        assert send(prefill, decode, sequence).num_tokens == 32
        assert sum(summed) == num_summed * TOKEN_BYTES + STATE_BYTES


def test_state_that_has_changed_in_the_same_page_is_sent_with_new_sums(engines):
    prefill, decode = engines
    cache, sequence = prefill.cache, prefill.prefill(32)
    state_page = cache.pages(sequence)[-1].tolist()
    assert isinstance(send(prefill, decode, sequence), Receipt)

    sequence.extend(range(32, 48))
    assert cache.resize_context(sequence, 48)
    for view, where, values in prefill._places(sequence, 32, 48):
        view[where] = values
    cache.commit(sequence, 48)
    assert cache.pages(sequence)[-1].tolist() == state_page
    assert isinstance(send(prefill, decode, sequence), Receipt)


@pytest.mark.parametrize("role", ["v", "v_scales"])
def test_damage_to_any_buffer_of_a_page_whose_sums_were_kept_is_caught(engines, role):
    prefill, decode = engines
    sequence = prefill.prefill(32)
    assert isinstance(send(prefill, decode, sequence), Receipt)
    page = int(prefill.cache.pages(sequence)[0][1])
    prefill.tensors[3, role].view(torch.int32)[page, 2, 9, 0] ^= 1
    decode.cache.clear()
    assert send(prefill, decode, sequence).cause is Cause.CORRUPT
