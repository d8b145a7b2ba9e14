import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from kvferry.engine.model import ModelRunner, inspect_model, load_model
from kvferry.engine.model.loading import share_weights
from kvferry.engine.step import Draw, SamplingParams
from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from tests.engine.model.paging import ScatteredPages
from tests.tiny_models import save_tiny_model


@pytest.fixture
def share():
    """`share_weights`, with the descriptors closed after the test."""
    made = []
    yield lambda *arguments: made.append(share_weights(*arguments)) or made[-1]
    for shared in made:
        os.close(shared.fd)


def logits_of(model):
    """The logits after a prompt, and after one more token."""
    draws = [Draw(0, SamplingParams(temperature=0))]
    with ScatteredPages(model.facts.groups, model.device, 8, 1, 48) as pages:
        runner = ModelRunner(model, pages.memory, max_batch_size=1, max_model_len=48)
        steps = (pages.step({0: span}, [*range(*span)], draws) for span in ((0, 40), (40, 41)))
        return torch.cat([runner.logits(step).cpu() for step in steps])


# Between them these have biases, ties, experts, a latent, recurrent layers and a vision tower.
@pytest.mark.parametrize(
    ("kind", "load_format"),
    [("qwen2", "auto"), ("gpt2", "dummy"), ("deepseek_v3", "auto"), ("qwen3_5", "auto")],
)
def test_shared_weights_give_the_same_id_and_logits(kind, load_format, tiny, device, share):
    facts = inspect_model(tiny(kind), device)
    own = load_model(facts, device, load_format)
    borrowed = load_model(facts, device, shared=share(facts, device, load_format))
    assert borrowed.model_id == own.model_id
    torch.testing.assert_close(logits_of(borrowed), logits_of(own), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", ["qwen2", "deepseek_v3", "qwen3_5"])
def test_the_model_keeps_no_copy_of_any_shared_weight(kind, tiny, share):
    facts = inspect_model(tiny(kind), HOST)
    shared = share(facts, HOST)
    model = load_model(facts, HOST, shared=shared)
    before, unread = logits_of(model), []
    buffers = dict(model.module.named_buffers())
    for name, weight in shared.map(writable=True).items():
        if name.endswith(("proj.weight", "proj.bias", "qkv.weight")) and name not in buffers:
            saved = weight.clone()
            weight.add_(torch.rand_like(weight))
            if torch.equal(logits_of(model), before):
                unread.append(name)
            weight.copy_(saved)
    assert not unread


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_tied_weights_stay_tied_and_are_stored_once(load_format, tmp_path, share):
    folder = save_tiny_model(tmp_path, vocab_size=20_000, tie_word_embeddings=True)
    facts = inspect_model(folder, HOST)
    shared = share(facts, HOST, load_format)
    module = load_model(facts, HOST, shared=shared).module
    assert module.get_input_embeddings().weight is module.get_output_embeddings().weight
    assert facts.weight_bytes < shared.size_bytes < 1.01 * facts.weight_bytes


def test_a_config_that_has_changed_since_the_load_is_refused(tiny, tmp_path, share):
    folder = shutil.copytree(tiny("llama"), tmp_path / "copy")
    shared = share(inspect_model(str(folder), HOST), HOST)
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 48}))
    with pytest.raises(KVFerryError, match="no longer fits the weights"):
        load_model(inspect_model(str(folder), HOST), HOST, shared=shared)
