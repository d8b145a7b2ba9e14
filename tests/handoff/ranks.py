"""One rank of a pretend engine, whose KV tells the layer, buffer, head and token it belongs to."""

import threading

import numpy as np
import torch

from kvferry.handoff import Progress, Prompt, Receipt, Transceiver, issue_ticket
from kvferry.memory import NO_PAGE, Device, KVMemory, LayerGroup, make_pool, record_event
from kvferry.transport import load_key
from tests.remote import eventually

GUARD = -7
SMALL_PROBE_BYTES = 2 << 20
"""The smallest pool that a GPU can have."""


def kv_values(layer, buffer, heads, tokens, head_dim, seed):
    """[head, token, dim], as int32, with no value alike in two places of one prompt."""
    head, token, dim = np.meshgrid(heads, tokens, np.arange(head_dim), indexing="ij")
    place = ((((seed * 16 + layer) * 2 + buffer) * 16 + head) * 2**20 + token) * head_dim + dim
    return torch.from_numpy((place * 2654435761 % 2**31).astype(np.int32))


class Rank:
    """`storage` is our own `pool`, or `head-major` or `token-major` tensors for each layer."""

    def __init__(
        self,
        *,
        layers=range(4),
        heads=range(2),
        tokens_per_page=16,
        storage="pool",
        windows=None,
        sink_tokens=0,
        num_buffers=2,
        head_dim=8,
        num_pages=48,
        dtype="float32",
        device="cpu",
        chunk_size=2 << 20,
        opaque=None,
        model_id="model",
        **options,
    ):
        self.shape = num_pages, len(heads), tokens_per_page, head_dim
        self.pools, self.tensors, self.sequences = [], {}, {}
        windows = [(windows or {}).get(layer) for layer in layers]
        if storage == "pool":
            groups = [
                LayerGroup(
                    layers=tuple(n for n, w in zip(layers, windows, strict=True) if w == window),
                    num_heads=len(heads),
                    head_dim=head_dim,
                    dtype=dtype,
                    num_buffers=num_buffers,
                    window=window,
                    sink_tokens=sink_tokens if window else 0,
                    first_head=heads[0],
                )
                for window in dict.fromkeys(windows)
            ]
            for group in groups:
                self._make_pool(group, Device.parse(device), chunk_size)
            self.memory = KVMemory.from_pools(groups, self.pools, tokens_per_page)
        else:
            for layer in layers:
                both = torch.empty(
                    num_buffers, *self.shape, dtype=getattr(torch, dtype), device=device
                )
                if storage == "token-major":
                    both = both.transpose(2, 3).contiguous().transpose(2, 3)
                self.tensors[layer] = tuple(both)
            self.memory = KVMemory.from_tensors(
                list(self.tensors.values()),
                first_layer=layers[0],
                first_head=heads[0],
                windows=windows,
                sink_tokens=sink_tokens,
                opaque=opaque,
            )
        self._start(model_id, options)

    def _start(self, model_id, options):
        self.reset()
        self.news, self.progress = threading.Event(), Progress()
        self.on_progress = None
        self.tx = Transceiver(self.memory, model_id, on_progress=self._announce, **options)

    def _announce(self):
        try:
            if self.on_progress is not None:
                self.on_progress()
        finally:
            self.news.set()

    def _make_pool(self, group, device, chunk_size):
        size = self.shape[0] * self.shape[2] * group.token_bytes
        self.pools.append(pool := make_pool(device, size, chunk_size))
        pool.resize(-(-size // chunk_size))
        pages = pool.tensor()[:size].view(getattr(torch, group.dtype))
        pages = pages.view(self.shape[0], len(group.layers), group.num_buffers, *self.shape[1:])
        for index, layer in enumerate(group.layers):
            self.tensors[layer] = tuple(pages[:, index].unbind(1))

    def reset(self):
        self.free = [
            list(np.random.default_rng(0).permutation(self.shape[0])) for _ in self.memory.layouts
        ]
        self.sequences.clear()
        for buffers in self.tensors.values():
            for tensor in buffers:
                tensor.view(torch.int32).fill_(GUARD)

    def allocate(self, num_tokens):
        """Scattered pages, and none behind a window."""
        size, pages = self.shape[2], []
        for layout, free in zip(self.memory.layouts, self.free, strict=True):
            used = {token // size for part in layout.group.visible(num_tokens) for token in part}
            count = -(-num_tokens // size)
            pages.append([int(free.pop()) if n in used else NO_PAGE for n in range(count)])
        return pages

    def _places(self, pages, num_tokens, start, end, seed):
        """For each tensor: a view indexed by [page, token], the indices, and the right values."""
        size = self.shape[2]
        for layout, group_pages in zip(self.memory.layouts, pages, strict=True):
            group = layout.group
            tokens = np.array(
                [t for part in group.visible(num_tokens) for t in part if start <= t < end], int
            )
            where = np.array(group_pages, int)[tokens // size], tokens % size
            for layer in group.layers:
                for buffer, tensor in enumerate(self.tensors[layer]):
                    view = tensor.view(torch.int32).transpose(1, 2)
                    values = kv_values(layer, buffer, group.heads, tokens, view.shape[3], seed)
                    yield view, where, values.transpose(0, 1).to(view.device)

    def write(self, pages, num_tokens, seed=0, start=0, end=None):
        for view, where, values in self._places(pages, num_tokens, start, end or num_tokens, seed):
            view[where] = values

    def endpoint(self):
        return self.tx.endpoint

    def offer(self, num_tokens, seed=0, ticket=None, written=None, **options):
        """Prefill a prompt, or its first `written` tokens. Returns the ticket and the hand-off."""
        ticket = ticket or self.tx.issue(prompt(num_tokens, seed))
        handoff = self.tx.offer(ticket)
        self.sequences[handoff] = self.allocate(num_tokens), num_tokens, seed
        if written != 0:
            self.publish(handoff, written or num_tokens, **options)
        return ticket, handoff

    def publish(self, handoff, end, **options):
        pages, num_tokens, seed = self.sequences[handoff]
        self.write(pages, num_tokens, seed, end=end)
        options.setdefault("after", record_event(self.memory.device))
        self.tx.publish(handoff, pages, end, **options)

    def expect(self, ticket, num_tokens, seed=0):
        handoff = self.tx.expect(ticket, prompt(num_tokens, seed))
        self.sequences[handoff] = self.allocate(num_tokens), num_tokens, seed
        return handoff

    def receive(self, handoff, start=0, **options):
        options.setdefault("after", record_event(self.memory.device))
        self.tx.receive(handoff, self.sequences[handoff][0], start, **options)

    def fetch(self, ticket, num_tokens, seed=0, start=0, **options):
        handoff = self.expect(ticket, num_tokens, seed)
        self.receive(handoff, start, **options)
        return handoff

    def is_granted(self, handoff, or_ended=False):
        """Whether every source has summed and granted all that it owes."""
        with self.tx._tracker:
            if (intake := self.tx._receiver._intakes.get(handoff)) is None:
                return or_ended
            total, has_sums = intake.ticket.num_tokens, self.tx._profile.checksum
            return all(
                leg.granted == total and (leg.page_checksums or not has_sums) for leg in intake.legs
            )

    def cancel(self, handoff):
        self.tx.cancel(handoff)

    def place(self, handoff, pages):
        """Give a hand-off other pages than those that were allocated for it."""
        self.sequences[handoff] = pages, *self.sequences[handoff][1:]

    def meet(self, endpoint):
        return self.tx.meet(endpoint)

    def hang_up(self):
        """End the links that are open now, and wait until they are gone."""
        links = self.tx._network.node._links
        for link in (open_now := links.copy()):
            link.close("the test hung up")
        eventually(lambda: links.isdisjoint(open_now))

    def holds(self, handoff, start=0, end=None):
        pages, num_tokens, seed = self.sequences[handoff]
        places = self._places(pages, num_tokens, start, end or num_tokens, seed)
        return all(torch.equal(view[where], values) for view, where, values in places)

    def written_bytes(self):
        tensors = (tensor for buffers in self.tensors.values() for tensor in buffers)
        return 4 * sum(int((tensor.view(torch.int32) != GUARD).sum()) for tensor in tensors)

    def poll(self):
        """All progress so far, having checked that nothing is reported twice."""
        new, seen = self.tx.poll(), self.progress
        assert not {*new.received, *new.sent, *new.failed} & {
            *seen.received,
            *seen.sent,
            *seen.failed,
        }
        assert not set(new.released) & set(seen.released)
        for field in ("received", "sent", "failed"):
            getattr(seen, field).update(getattr(new, field))
        seen.released += new.released
        return seen

    def outcome(self, handoff, released=True):
        """Wait for a hand-off's receipt or failure."""
        while True:
            self.news.clear()
            seen = self.poll()
            outcome = (seen.received | seen.sent | seen.failed).get(handoff)
            if outcome is not None and (handoff in seen.released or not released):
                return outcome
            assert self.news.wait(60), "the hand-off hangs"

    def close(self):
        self.tx.close()
        for pool in self.pools:
            pool.close()


def prompt(num_tokens, seed=0):
    return Prompt(range(seed, seed + num_tokens))


def is_received(receiver, intake, start=0):
    """Wait for a hand-off that must succeed, and say whether its KV is right."""
    assert isinstance(outcome := receiver.outcome(intake), Receipt), outcome
    return receiver.holds(intake, start)


def ticket_for(sources, num_tokens):
    return issue_ticket(load_key(), "model", prompt(num_tokens), [s.endpoint() for s in sources])


class Gate:
    """An event that ends when the test says so."""

    def __init__(self):
        opened = threading.Event()
        self.open, self.query, self.synchronize = opened.set, opened.is_set, opened.wait
