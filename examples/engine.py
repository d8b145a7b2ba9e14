"""A prefill engine and a decode engine on kvferry's cache manager, hand-off and store.

    python examples/engine.py

It serves three prompts with a toy model on the CPU, and prints where the KV of each came from. The
first is computed. The second shares a prefix with it, and finds that in the cache. The third comes
after both engines have restarted, and finds the earlier conversation in the store.

To stay short, the engines share a process and wait for each step of one request. A real engine has
a process of its own and never waits: once per scheduler step it calls `cache.poll()`,
`transceiver.poll()` and each store job's `done()`, and runs the requests that are ready.
"""

import random
import tempfile
import time
from contextlib import ExitStack

import torch
from own_tensors.engine import BLOCK_SIZE, HEAD_DIM, HEADS, LAYERS, NUM_BLOCKS, VOCAB, Model

from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.handoff import Prompt, Transceiver
from kvferry.memory import LayerGroup, record_event
from kvferry.store import KVStore

DEVICE, MAX_TOKENS = "cpu", 12
MODEL_ID = "toy model, seed 0"  # must change whenever the weights do
GROUP = LayerGroup(layers=range(LAYERS), num_heads=HEADS, head_dim=HEAD_DIM, dtype="float32")
CONFIG = CacheConfig(num_tokens=1024, tokens_per_page=BLOCK_SIZE)


class Engine(ExitStack):
    """What prefill and decode have in common. Use it in a `with` block, which closes its parts."""

    def __init__(self, store_dir):
        super().__init__()
        self.model = Model(DEVICE)
        self.cache = self.enter_context(KVCacheManager([GROUP], CONFIG, DEVICE))
        # The model, the transceiver and the store know the cache only by where its pages lie.
        memory = self.cache.memory
        self.transceiver = self.enter_context(Transceiver(memory, MODEL_ID))
        self.store = self.enter_context(KVStore(store_dir, memory, MODEL_ID))
        # `tensor` is indexed [page, head, token, dim], and this model wants tokens before heads.
        self.kv = [
            [memory.tensor(layer, role).transpose(1, 2) for role in ("k", "v")]
            for layer in range(LAYERS)
        ]

    def admit(self, sequence, **options):
        """Match the sequence's prefix in the cache, and allocate pages for the rest."""
        if not self.cache.prepare_context(sequence, **options):
            raise MemoryError("the cache is full")  # a real engine leaves the request queued

    def step(self, sequence, tokens):
        """Run the model on those `tokens` that have no KV yet, and return the next token."""
        if not self.cache.resize_context(sequence, len(tokens)):
            raise MemoryError("the cache is full")  # a real engine suspends another request
        start, (pages,) = sequence.num_committed, self.cache.pages(sequence)
        token = self.model.forward(tokens[start:], start, self.kv, pages.tolist())
        self.cache.commit(sequence, len(tokens))  # from now on, other prompts can reuse this KV
        self.cache.poll()
        return token

    def wait_until_released(self, handoff):
        """Wait until no copy can touch the hand-off's pages. Returns whether it succeeded."""
        has_failed = False
        while True:
            progress = self.transceiver.poll()
            if failure := progress.failed.get(handoff):
                print(f"  the hand-off failed: {failure}")
                has_failed = True
            if handoff in progress.released:
                return not has_failed
            time.sleep(0.001)


class PrefillEngine(Engine):
    def prefill(self, prompt):
        """Make the KV of all tokens but the last, which decode runs itself, and offer it."""
        sequence, context = Sequence(prompt), prompt[:-1]
        self.admit_and_load(sequence, Prompt(prompt))
        num_stored = sequence.num_committed - sequence.num_cached
        num_missing = len(context) - sequence.num_committed
        if num_missing:
            self.step(sequence, context)
        report("prefill", cache=sequence.num_cached, store=num_stored, computed=num_missing)

        # The pages must stay where they are until the hand-off is released. The index slot is not
        # needed for that, so another request can have it.
        self.cache.pin(sequence)
        self.cache.release_index_slot(sequence)
        ticket = self.transceiver.issue(Prompt(context))
        handoff = self.transceiver.offer(ticket)
        pages = self.cache.pages(sequence)
        self.transceiver.publish(handoff, pages, len(context), after=record_event(DEVICE))
        return ticket, handoff, sequence

    def admit_and_load(self, sequence, prompt):
        """Admit the sequence, and load from the store whatever that has beyond the cache."""
        hit = self.store.find(prompt, start=self.cache.probe(sequence)).result()
        if hit is None:
            self.admit(sequence)
            return
        # `handoff=True` says that something other than the model writes the KV, and pins the pages.
        self.admit(sequence, handoff=True, handoff_tokens=hit.num_tokens)
        pages = self.cache.pages(sequence)
        load = self.store.load(prompt, hit, pages, sequence.num_cached, record_event(DEVICE))
        self.cache.commit(sequence, load.result())  # fewer than the hit's, if the store is damaged
        self.cache.unpin(sequence)

    def finish(self, handoff, sequence):
        """Free the pages once decode is done with them. Their KV stays cached until evicted."""
        self.wait_until_released(handoff)
        self.cache.free_resources(sequence)


class DecodeEngine(Engine):
    def decode(self, prompt, ticket):
        """Fetch the KV that this engine lacks, generate an answer, and save both in the store."""
        sequence, context = Sequence(prompt), prompt[:-1]
        handoff = self.transceiver.expect(ticket, Prompt(context))
        self.admit(sequence, handoff=True)
        pages = self.cache.pages(sequence)
        self.transceiver.receive(handoff, pages, sequence.num_cached, record_event(DEVICE))
        if self.wait_until_released(handoff):
            self.cache.commit(sequence, len(context))
            self.cache.unpin(sequence)
        else:  # start again as an ordinary request, and compute the prompt here
            self.cache.free_resources(sequence)
            self.admit(sequence)
        num_received = sequence.num_committed - sequence.num_cached
        num_missing = len(prompt) - sequence.num_committed
        report("decode", cache=sequence.num_cached, handoff=num_received, computed=num_missing)

        tokens = list(prompt)
        for _ in range(MAX_TOKENS):
            tokens.append(self.step(sequence, tokens))
            sequence.extend(tokens[-1:])

        # The last token was sampled but never run, so it has no KV to save.
        self.cache.pin(sequence)
        pages = self.cache.pages(sequence)
        self.store.save(Prompt(tokens[:-1]), pages, after=record_event(DEVICE)).result()
        self.cache.free_resources(sequence)
        return tokens[len(prompt) :]


def report(engine, **origins):
    print(f"  {engine + ':':<9}" + ", ".join(f"{name} {n}" for name, n in origins.items()))


def generate_without_cache(prompt):
    """The right answer: every step computes all of its KV again, in plain tensors."""
    model, tokens = Model(DEVICE), list(prompt)
    for _ in range(MAX_TOKENS):
        kv = torch.zeros(LAYERS, 2, NUM_BLOCKS, BLOCK_SIZE, HEADS, HEAD_DIM, device=DEVICE)
        tokens.append(model.forward(tokens, 0, kv, range(NUM_BLOCKS)))
    return tokens[len(prompt) :]


def serve(title, prompt, prefill, decode):
    """The router's job. Only the ticket, which is text, goes from one engine to the other."""
    print(f"{title} ({len(prompt)} tokens)")
    ticket, handoff, sequence = prefill.prefill(prompt)
    answer = decode.decode(prompt, ticket)
    prefill.finish(handoff, sequence)
    assert answer == generate_without_cache(prompt), "the KV was wrong"
    print(f"  answer:  {answer}, the same as with no cache")
    return answer


def main():
    rng = random.Random(0)
    system, first, second, follow_up = (rng.choices(range(VOCAB), k=n) for n in (60, 20, 20, 10))
    with tempfile.TemporaryDirectory() as store_dir:
        with PrefillEngine(store_dir) as prefill, DecodeEngine(store_dir) as decode:
            answer = serve("A new prompt", system + first, prefill, decode)
            serve("Another with the same start", system + second, prefill, decode)
        with PrefillEngine(store_dir) as prefill, DecodeEngine(store_dir) as decode:
            conversation = system + first + answer + follow_up
            serve("The first one's next turn, after a restart", conversation, prefill, decode)


if __name__ == "__main__":
    main()
