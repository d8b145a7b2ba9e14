import torch

from kvferry.handoff import Prompt, Transceiver
from kvferry.memory import KVMemory

theirs = torch.randn(2, 8, 4, 16, 64)  # one layer: [K|V, page, head, token, dim]
ours, prompt = torch.zeros(2, 4, 4, 32, 64), Prompt(range(40))
prefill, decode = (Transceiver(KVMemory.from_tensors([kv]), "my-model") for kv in (theirs, ours))
with prefill, decode:
    ticket = prefill.issue(prompt)
    prefill.publish(prefill.offer(ticket), pages=[[5, 0, 3]], num_tokens=40)
    decode.receive(decode.expect(ticket, prompt), pages=[[2, 1]])
    while not (progress := decode.poll()):  # an engine polls once a step
        pass
assert progress.received and torch.equal(ours[:, 2, :, :16], theirs[:, 5])  # noqa: PT018
