"""Prefill and decode processes on the GPU."""

import re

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
    flags = ("--device=cuda", "--dtype=float32", "--max-batch-size=8", "--max-batch-tokens=256")
    flags += ("--on-handoff-failure=fail", "--transport", transport)
    routing = "--handoff-order", order, "--local-prefill-tokens", 0
    server, *_ = servers.pair(*flags, model=model, routing=routing)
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


def test_prompt_scores_and_grammars_hold_through_a_handoff(servers, tiny_model, new_prompt):
    flags = ("--device=cuda", "--dtype=float32", "--max-batch-size=8", "--max-batch-tokens=256")
    server, *_ = servers.pair(*flags, model=tiny_model, routing=("--local-prefill-tokens", 0))
    prompts = [new_prompt(length) for length in (2, 17, 256, 900)]
    replies = at_once(lambda each: server.post(greedy(each, 4, echo=True, logprobs=0)), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        (choice,) = reply.json()["choices"]
        tokens = prompt + choice["token_ids"]
        logprobs = reference_logits(tiny_model, tokens[:-1]).log_softmax(-1)
        expected = logprobs[range(len(tokens) - 1), tokens[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, *expected], abs=2e-3)

    def answer(pattern):
        body = {"prompt": "abc", "n": 3, "max_tokens": 99, "structured_outputs": {"regex": pattern}}
        return server.post(body).json()["choices"]

    patterns = [f"([a-c]{{{length}}} [0-9]{{2}};){{6}}" for length in range(1, 7)]
    for pattern, choices in zip(patterns, at_once(answer, patterns), strict=True):
        assert all(re.fullmatch(pattern, choice["text"]) for choice in choices)


def test_serve_finds_the_gpu_and_budgets_it_before_loading(servers, tiny_model, new_prompt):
    flags = ("--port=0", "--max-batch-size=2")
    refused = servers.run("serve", tiny_model, *flags, "--cache-size=9TiB")
    server = servers.run("serve", tiny_model, *flags, "--cache-size=64MiB")
    assert refused.exit_code() == 1
    assert "use a cache of at most" in refused.output
    prompt = new_prompt(100)
    assert server.tokens(prompt) == reference_tokens(tiny_model, prompt, 8)
    for worker in server.workers():
        assert (worker.device[:4], worker.handoffs.tokens) == ("cuda", 100)
