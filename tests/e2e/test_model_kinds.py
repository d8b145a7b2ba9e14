"""A hybrid and a model with latent attention, through `kvferry serve` as a pair."""

import pytest

from tests.e2e.servers import at_once
from tests.tiny_models import reference_tokens, save_tiny_model


@pytest.mark.parametrize("model_type", ["qwen3_5", "deepseek_v3"])
def test_a_pair_gives_the_tokens_of_transformers(servers, tmp_path, new_prompt, model_type, device):
    model = save_tiny_model(tmp_path / "model", model_type)
    flags = ("--port=0", f"--device={device}", "--dtype=float32", "--cache-size=64MiB")
    flags += ("--max-batch-size=4", "--max-batch-tokens=64", "--on-handoff-failure=fail")
    server = servers.run("serve", model, *flags).wait_ready()
    prompts = [new_prompt(length) for length in (2, 17, 200)]
    assert at_once(server.tokens, prompts) == [reference_tokens(model, p, 8) for p in prompts]
    handoffs = server.status("decode").handoffs
    assert (handoffs.completed, handoffs.tokens) == (3, 2 + 17 + 200)
