import threading

import torch

from kvferry.handoff import Prompt, Transceiver, issue_ticket
from kvferry.memory import KVMemory, record_event
from kvferry.transport import load_key

halves = [torch.randn(2, 8, 2, 16, 64) for _ in range(2)]  # [K|V, page, head, token, dim]
whole = torch.zeros(2, 8, 24, 4, 64).transpose(2, 3)
sources = [
    Transceiver(KVMemory.from_tensors([kv], first_head=2 * rank), "model", rank=rank, num_ranks=2)
    for rank, kv in enumerate(halves)
]
news = threading.Event()
receiver = Transceiver(KVMemory.from_tensors([whole]), "model", on_progress=news.set)

prompt = Prompt(range(40))
ticket = issue_ticket(load_key(), "model", prompt, [each.endpoint for each in sources])
for source in sources:
    source.publish(source.offer(ticket), [[5, 0, 3]], 40, after=record_event("cpu"))

handoff = receiver.expect(ticket, prompt)
receiver.receive(handoff, [[7, 1]])
news.wait()
print(receiver.poll().received[handoff])
assert torch.equal(whole[:, 7, 2:, :16], halves[1][:, 5])
for transceiver in (*sources, receiver):
    transceiver.close()
