"""That engine in two processes. Run: python disaggregated.py [cpu|cuda]"""

import multiprocessing
import sys
import time

from engine import Engine

from kvferry.handoff import Prompt, Transceiver
from kvferry.memory import KVMemory, record_event

PROMPT, MAX_TOKENS = list(range(3, 40)), 12
HANDED_OVER = Prompt(PROMPT[:-1])  # decode runs the last token itself


def connect(engine):
    layers = [tuple(kv.transpose(2, 3)) for kv in engine.kv]  # (K, V) as [block, head, token, dim]
    return Transceiver(KVMemory.from_tensors(layers), model_id="example, seed 0")


def finish(transceiver, handoff):
    """A real engine would poll once a step, for all its hand-offs. Returns the failure, if any."""
    failure = None
    while True:
        progress = transceiver.poll()
        failure = progress.failed.get(handoff, failure)
        if handoff in progress.released:
            return failure
        time.sleep(0.001)


def prefill(device, tickets):
    engine = Engine(device)
    with connect(engine) as transceiver:
        blocks, ticket = engine.allocate(len(PROMPT)), transceiver.issue(HANDED_OVER)
        engine.forward(PROMPT[:-1], 0, blocks)
        handoff, written = transceiver.offer(ticket), record_event(device)
        transceiver.publish(handoff, [blocks], len(PROMPT) - 1, after=written)
        tickets.put(ticket)  # it is text, so it can travel any way you like
        finish(transceiver, handoff)
        engine.free(blocks)


if __name__ == "__main__":
    device, spawn = (sys.argv[1:] or ["cpu"])[0], multiprocessing.get_context("spawn")
    tickets, engine = spawn.Queue(), Engine(device)
    spawn.Process(target=prefill, args=(device, tickets)).start()
    with connect(engine) as transceiver:
        handoff = transceiver.expect(tickets.get(), HANDED_OVER)
        blocks = engine.allocate(len(PROMPT) + MAX_TOKENS)
        transceiver.receive(handoff, [blocks], after=record_event(device))
        num_cached = 0 if finish(transceiver, handoff) else len(PROMPT) - 1  # else recompute
    print(f"received {num_cached} tokens:", engine.generate(PROMPT, MAX_TOKENS, blocks, num_cached))
