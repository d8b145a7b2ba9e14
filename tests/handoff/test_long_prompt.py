import pytest
import torch

from kvferry.bench.partner import Partner
from kvferry.bench.ranks import TOKEN_BYTES, Rank, Shard
from kvferry.handoff import Prompt
from kvferry.memory import Device

GPU, LONG = Device("cuda"), Shard(128_000)
SHORT_TOKENS = 160


class Source(Rank):
    def offer(self, num_tokens, first_page):
        held = self._shards[LONG]
        ticket = held.transceiver.issue(Prompt(range(num_tokens)))
        held.transceiver.publish(
            held.transceiver.offer(ticket), [held.pages[first_page:]], num_tokens
        )
        return ticket

    def page_sums(self):
        return page_sums(self._shards[LONG])


def page_sums(held):
    """In prompt order, and by torch alone, so that no kernel of ours vouches for itself."""
    words = held.memory.owners[0].tensor().view(torch.int64).view(-1, 16 * TOKEN_BYTES // 8)
    return words.sum(1).cpu()[held.pages].tolist()


@pytest.mark.gpu
def test_128000_tokens_cross_under_continuous_short_traffic():
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GiB of free GPU memory")
    receiver = Rank(GPU, rank=0, seed=1)
    with Partner(Source, GPU, rank=0, seed=0) as source:
        endpoint = source.start(Source.open, LONG)
        receiver.open(LONG)
        held = receiver._shards[LONG]
        tx, spare = held.transceiver, sorted(set(range(10_000)) - set(held.pages.tolist()))
        held.memory.owners[0].tensor().zero_()
        torch.cuda.synchronize()
        assert tx.meet(endpoint.result()).transport == "local"

        def fetch(ticket, num_tokens, pages):
            handoff = tx.expect(ticket, Prompt(range(num_tokens)))
            tx.receive(handoff, [pages])
            return handoff

        shorts = [source.call(Source.offer, SHORT_TOKENS, n) for n in range(400)]
        long, order = (
            fetch(source.call(Source.offer, LONG.num_tokens, 0), LONG.num_tokens, held.pages),
            [],
        )
        while shorts and long not in order:
            short = fetch(shorts.pop(), SHORT_TOKENS, spare)
            while short not in order:
                receiver._news.wait(60)
                receiver._news.clear()
                progress = tx.poll()
                assert not progress.failed
                order += progress.received
        while long not in order:
            order += tx.poll().received

        assert order.index(long) >= 3, "short prompts take turns with a long one"
        assert page_sums(held) == source.call(Source.page_sums)
    receiver.close()
