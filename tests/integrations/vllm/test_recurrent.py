"""Recurrent state in vLLM's tensors, between servers whose ranks cut it differently."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import torch

from kvferry.handoff import Cause, Prompt, issue_ticket
from kvferry.integrations.vllm.blocks import Blocks
from kvferry.integrations.vllm.commands import Expect, Load, Offer, Publish, Skip
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.sharding import Sharding
from kvferry.integrations.vllm.tables import BlockTable
from kvferry.integrations.vllm.worker import WorkerConnector
from kvferry.transport import load_key
from tests.remote import eventually

NAME, PROMPT = "model.layers.1.mixer", Prompt(range(40))
HEADS, VALUE_DIM, KEY_DIM, INPUTS = 4, 6, 8, 3
VALUES = HEADS * VALUE_DIM
# The widths of the convolution's sections, and whether every rank has a section whole.
KINDS = {
    "gated delta": (
        "QwenGatedDeltaNetAttention",
        [(2 * KEY_DIM, False), (2 * KEY_DIM, False), (VALUES, False)],
    ),
    "mamba-2": ("MambaMixer2", [(VALUES, False), (2 * KEY_DIM, False), (2 * KEY_DIM, False)]),
    "mamba-2, one group": ("MambaMixer2", [(VALUES, False), (KEY_DIM, True), (KEY_DIM, True)]),
    "unknown": ("Other", [(VALUES, False), (4 * KEY_DIM, False)]),
}


class Rank:
    """Its two states lie side by side in each block of one buffer, as in vLLM."""

    def __init__(self, kind, rank, size, dim_first, device):
        class_name, sections = KINDS[kind]
        noise = torch.Generator().manual_seed(0)
        whole = [torch.randn(INPUTS, width, generator=noise).bfloat16() for width, _ in sections]
        shares = [
            x if s[1] else x.chunk(size, 1)[rank] for x, s in zip(whole, sections, strict=True)
        ]
        conv = torch.cat(shares, 1).T if dim_first else torch.cat(shares, 1)
        recurrent = torch.randn(HEADS, VALUE_DIM, KEY_DIM, generator=noise).chunk(size)[rank]
        self.right = [each.to(str(device)) for each in (conv, recurrent)]
        sizes = [conv.nbytes, recurrent.nbytes, 64]
        raw = torch.zeros(5, sum(sizes), dtype=torch.int8, device=str(device)).split(sizes, 1)
        self.states = [
            part.view(like.dtype).view(5, *like.shape)
            for part, like in zip(raw, self.right, strict=False)
        ]
        spec = SimpleNamespace(tp_replicated=False)
        sharding = Sharding(
            tp_rank=rank,
            tp_size=size,
            is_conv_dim_first=dim_first,
            has_one_group="one" in kind,
            classes={NAME: class_name},
        )
        blocks = Blocks(
            [BlockTable("state", 16, None, {NAME: spec})], {NAME: self.states}, sharding
        )
        self.connector = WorkerConnector(blocks, "model", Settings(), rank=rank, num_ranks=size)

    def has_only(self, block):
        return all(
            torch.equal(state[block], right) and state.count_nonzero() == right.count_nonzero()
            for state, right in zip(self.states, self.right, strict=True)
        )


@pytest.fixture
def hand_off(device):
    def run(kind, sizes, layouts=(False, False), command=None):
        """Returns the receiving ranks, and the causes of their failures."""
        sources, receivers = (
            [Rank(kind, rank, size, dim_first, device) for rank in range(size)]
            for size, dim_first in zip(sizes, layouts, strict=True)
        )
        for rank in sources + receivers:
            stack.enter_context(closing(rank.connector))
        ticket = issue_ticket(
            load_key(), "model", PROMPT, [each.connector.endpoint for each in sources]
        )
        for source in sources:
            for state, right in zip(source.states, source.right, strict=True):
                state[3] = right
            assert source.has_only(3)  # which also waits for the device
            source.connector.run([Offer("p", ticket), Publish("p", [[3]], 40)])
        for receiver in receivers:
            receiver.connector.run([Expect("d", ticket, PROMPT), command or Load("d", [[1]], 32)])
        for rank in sources if command else receivers:
            eventually(lambda rank=rank: any(vars(rank.connector.take_finished()).values()))
        outcomes = [rank.connector.take_outcomes().failed.values() for rank in receivers]
        return receivers, {failure.cause for each in outcomes for failure in each}

    with ExitStack() as stack:
        yield run


@pytest.mark.parametrize("dim_first", [False, True], ids=["SD", "DS"])
@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)], ids=str)
@pytest.mark.parametrize("kind", list(KINDS)[:3])
def test_each_rank_gets_its_share_of_every_section(hand_off, kind, sizes, dim_first):
    receivers, causes = hand_off(kind, sizes, (dim_first, dim_first))
    assert not causes
    assert all(receiver.has_only(1) for receiver in receivers)


def test_an_unknown_state_moves_only_between_equal_ranks(hand_off):
    assert all(receiver.has_only(1) for receiver in hand_off("unknown", (2, 2))[0])
    assert Cause.MISMATCH in hand_off("unknown", (2, 1))[1]


@pytest.mark.parametrize("kind", ["gated delta", "unknown"])
def test_the_two_layouts_of_a_convolution_refuse_each_other(hand_off, kind):
    assert hand_off(kind, (1, 1), layouts=(False, True))[1] == {Cause.MISMATCH}


def test_a_full_hit_frees_the_source_and_writes_nothing(hand_off):
    (receiver,), _ = hand_off("gated delta", (1, 1), command=Skip("d", 40))
    assert not any(state.any() for state in receiver.states)


def test_state_lies_in_the_block_of_its_last_token():
    table = BlockTable("state", 16, None, {})
    assert [table.to_move([0, 7, 8, 9], end) for end in (17, 32, 33)] == [[7], [7], [8]]
