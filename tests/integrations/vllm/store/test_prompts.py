"""What a request's KV is named by in the store."""

import time
from types import SimpleNamespace

import pytest

from kvferry.integrations.vllm.store.adapters import Adapters
from kvferry.integrations.vllm.store.prompts import Prompts, first_tokens
from tests.integrations.vllm.engines import request
from tests.remote import eventually


def with_image(digest):
    place = SimpleNamespace(offset=40, length=10)
    image = SimpleNamespace(mm_position=place, mm_hash=digest, identifier=digest)
    return request("r", 60, mm_features=[image])


def save_adapter(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_text(weights)
    return folder


def new_server():
    """A file's time of change can lag the clock by one tick."""
    prompts = Prompts(Adapters(30))
    time.sleep(0.02)
    return prompts


def adapter_of(prompts, folder, name="name"):
    arrived = request("r", 60, lora_request=SimpleNamespace(lora_name=name, lora_path=str(folder)))
    eventually(lambda: prompts.is_ready(arrived))
    prompt = prompts.of(arrived, 60)
    return prompt and prompt.adapter


@pytest.mark.parametrize("lookahead", [0, 1])
def test_prompts_with_other_images_share_only_what_does_not_depend_on_them(lookahead):
    prompts, shared = Prompts(Adapters(1), lookahead), 40 - lookahead
    one, other = (prompts.of(with_image(digit * 64), 59) for digit in "ab")
    assert first_tokens(one, shared) == first_tokens(other, shared)
    assert first_tokens(one, shared + 1) != first_tokens(other, shared + 1)


@pytest.mark.parametrize(("digest", "hashes_media"), [("mm-0-image-0", True), ("a" * 64, False)])
def test_a_prompt_ends_before_an_image_that_is_not_named_by_its_hash(digest, hashes_media):
    prompt = Prompts(Adapters(1), 0, hashes_media).of(with_image(digest), 60)
    assert (len(prompt.tokens), prompt.contents) == (40, [])


def test_prompt_embeddings_are_left_out_and_that_is_logged_once(caplog):
    prompts = Prompts(Adapters(1))
    assert not any(prompts.of(request("r", 60, prompt_embeds=object()), 60) for _ in range(2))
    assert caplog.text.count("prompt embeddings") == 1


def test_an_adapter_is_named_by_its_weights(tmp_path):
    one, copy, other = (save_adapter(tmp_path / name, name[0]) for name in ("a", "a2", "b"))
    assert adapter_of(new_server(), one) == adapter_of(new_server(), copy, "another name")
    assert adapter_of(new_server(), one) != adapter_of(new_server(), other)


def test_an_adapter_that_may_not_be_what_the_ranks_hold_is_left_out(tmp_path):
    one, other = save_adapter(tmp_path / "one", "a"), save_adapter(tmp_path / "other", "b")
    prompts = new_server()
    assert adapter_of(prompts, one, "reused")
    assert not adapter_of(prompts, other, "reused")
    assert not adapter_of(prompts, one, "reused")
    assert adapter_of(prompts, one, "rewritten")
    save_adapter(one, "c")
    assert not adapter_of(prompts, one, "rewritten")
    assert not adapter_of(prompts, one, "first used after that")
    assert not adapter_of(prompts, "someone/on-the-hub", "remote")
