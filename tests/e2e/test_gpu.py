"""`kvferry serve` with both workers on the GPU."""

import pytest

from tests.e2e.servers import at_once, greedy
from tests.tiny_models import reference_logits, reference_tokens, save_tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("model_type", "transport", "order"),
    [("llama", "local", "context-first"), ("gemma3_text", "tcp", "generation-first")],
)
def test_tokens_and_logprobs_equal_transformers_on_the_cpu(
    servers, tmp_path, new_prompt, model_type, transport, order
):
    model = save_tiny_model(tmp_path / "model", model_type)
    flags = ("--device=cuda", "--dtype=float32", "--cache-size=64MiB", "--max-batch-size=8")
    flags += ("--max-batch-tokens=256", "--on-handoff-failure=fail", "--transport", transport)
    server = servers.run("serve", model, "--port=0", *flags, "--handoff-order", order, fork=False)
    prompts = [new_prompt(length) for length in (2, 16, 17, 33, 97, 256, 600, 1500)]
    expected = [reference_tokens(model, prompt, 16) for prompt in prompts]

    moved_tokens = []
    for _cache in ("cold", "warm"):
        replies = at_once(lambda prompt: server.post(greedy(prompt, 16, logprobs=0)), prompts)
        for prompt, tokens, reply in zip(prompts, expected, replies, strict=True):
            (choice,) = reply.json()["choices"]
            assert choice["token_ids"] == tokens
            logprobs = reference_logits(model, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(
                -1
            )
            chosen = logprobs[range(len(tokens)), tokens].tolist()
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(chosen, abs=2e-3)
        server.wait_clean()
        decode = server.status("decode")
        moved_tokens.append(decode.handoffs.tokens - sum(moved_tokens))

    assert decode.device.startswith("cuda")
    assert (decode.transport, decode.handoffs.completed) == (transport, 2 * len(prompts))
    assert moved_tokens[0] >= sum(len(prompt) - 2 for prompt in prompts) > 2 * moved_tokens[1]
