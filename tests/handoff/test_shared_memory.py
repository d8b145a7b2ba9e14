"""Buffers and layer groups that are views of the same memory never overwrite each other."""

from contextlib import ExitStack

import pytest
import torch
from msgspec.structs import replace

from kvferry.handoff import Prompt, Transceiver
from kvferry.memory import KVMemory
from tests.remote import eventually

pytestmark = [
    pytest.mark.usefixtures("small_probe"),
    pytest.mark.filterwarnings("ignore:a KV tensor is given twice"),
]

PROMPT = Prompt(range(4))
SHAPE = 8, 1, 4  # [page, head, token]


@pytest.fixture
def send():
    with ExitStack() as stack:

        def send(theirs, ours, their_pages, our_pages):
            source, receiver = (stack.enter_context(Transceiver(m, "m")) for m in (theirs, ours))
            source.publish(source.offer(ticket := source.issue(PROMPT)), their_pages, 4)
            receiver.receive(receiver.expect(ticket, PROMPT), our_pages)
            news = eventually(lambda: (found := receiver.poll()).received or found.failed)
            return next(iter(news.values()))

        yield send


def apart(k_width=12, v_width=8):
    return torch.randn(*SHAPE, k_width), torch.randn(*SHAPE, v_width)


OVERLAPPING = {
    "V is the start of K": lambda: ((k := torch.randn(*SHAPE, 12)), k[..., :8]),
    "V is the end of K": lambda: ((k := torch.randn(*SHAPE, 12)), k[..., 4:]),
    "V is K from a later page on": lambda: (
        (both := torch.randn(13, 1, 4, 12))[:8],
        both[5:, ..., :8],
    ),
}


@pytest.mark.parametrize("how", OVERLAPPING)
def test_unequal_buffers_that_overlap_can_be_sent_but_not_received_into(send, how):
    shared, separate = OVERLAPPING[how](), apart()
    memories = KVMemory.from_tensors([shared]), KVMemory.from_tensors([separate])
    assert send(*memories, [[5]], [[2]]).num_tokens == 4
    for ours, theirs in zip(separate, shared, strict=True):
        assert torch.equal(ours[2], theirs[5])
    with pytest.raises(ValueError, match="layer group 0 overlaps itself"):
        send(*reversed(memories), [[5]], [[2]])


@pytest.mark.parametrize("first_word", [0, 6])
def test_state_and_attention_may_share_a_tensor_but_not_a_page(send, first_word):
    def describe(data):
        layer = data[:, :48].view(*SHAPE, 12), data[:, 48:].view(*SHAPE, 8)
        state = {"recurrent": data[:, first_word : first_word + 30].view(8, 2, 3, 5)}
        return KVMemory.from_tensors([layer, None], states=[None, state]), state["recurrent"]

    sent, got = torch.randn(8, 80), torch.zeros(8, 80)
    (theirs, their_state), (ours, our_state) = describe(sent), describe(got)
    with pytest.raises(ValueError, match="page 2 is named for two groups that share memory"):
        send(theirs, ours, [[5], [6]], [[2], [2]])
    assert send(theirs, ours, [[5], [6]], [[2], [3]]).num_tokens == 4
    assert torch.equal(got[2], sent[5])
    assert torch.equal(our_state[3], their_state[6])


def test_groups_that_only_take_turns_in_a_tensor_number_their_pages_apart(send):
    sent, got = torch.randn(8, 80), torch.zeros(8, 80)
    memories = (
        KVMemory.from_tensors(
            [(data[:, :48].view(*SHAPE, 12),)], states=[{"conv": data[:, 48:].view(8, 2, 2, 8)}]
        )
        for data in (sent, got)
    )
    assert send(*memories, [[5], [5]], [[2], [2]]).num_tokens == 4
    assert torch.equal(got[2], sent[5])


def test_a_layout_without_a_count_of_pages_has_as_many_as_its_narrow_buffer_has_room_for(send):
    data, theirs = torch.zeros(8 * 4 * (1 + 12)), apart(1, 12)
    ours = data[:32].view(*SHAPE, 1), data[32:].view(*SHAPE, 12)
    memory = KVMemory.from_tensors([ours])
    memory = replace(memory, layouts=[replace(memory.layouts[0], num_pages=None)])
    assert send(KVMemory.from_tensors([theirs]), memory, [[5]], [[7]]).num_tokens == 4
    assert all(torch.equal(got[7], sent[5]) for got, sent in zip(ours, theirs, strict=True))
    assert "room for 8 pages" in send(KVMemory.from_tensors([theirs]), memory, [[5]], [[8]]).detail
