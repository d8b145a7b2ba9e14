"""Prompts with images between two real vLLM servers. All images have the same tokens."""

import base64
import importlib.util
import io
import re
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.integrations.vllm.models import DTYPES, SIZED, save_model
from tests.integrations.vllm.servers import Server, needs_vllm

pytestmark = [
    *needs_vllm,
    pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision"),
]

TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


def save_llava(folder):
    text = transformers.AutoModelForCausalLM.from_pretrained(model := save_model(folder, "plain"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(
        **shape, num_hidden_layers=2, image_size=112, patch_size=8
    )
    config = transformers.LlavaConfig(
        text_config=text.config,
        vision_config=vision,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=196,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        llava = transformers.LlavaForConditionalGeneration(config)
        llava.model.language_model.load_state_dict(text.model.state_dict())
        llava.lm_head.load_state_dict(text.lm_head.state_dict())
    llava.save_pretrained(folder := folder / "llava")
    weights = load_file(file := folder / "model.safetensors")  # vLLM knows only the older names
    older = partial(re.sub, r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.")
    save_file({older(name): weight.clone() for name, weight in weights.items()}, file)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 112}, crop_size=112)
    transformers.LlavaProcessor(
        images, tokenizer, 8, "default", TEMPLATE, num_additional_image_tokens=1
    ).save_pretrained(folder)
    return str(folder)


@contextmanager
def serving(folder, *flags):
    model, options = save_llava(folder), {"dtype": DTYPES["plain"]}
    with ExitStack() as stack:
        prefill, decode = [
            stack.enter_context(
                Server.vllm(folder / role, model, *SIZED, *flags, core=core, role=role, **options)
            )
            for core, role in enumerate(("kv_producer", "kv_consumer"))
        ]
        yield SimpleNamespace(prefill=prefill.ready(), decode=decode.ready())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("pair")) as servers:
        yield servers


def ask(server, seed, params=None, **fields):
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 64 * seed, (112, 112, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    body = {"model": "model", "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    body |= {"temperature": 0, "logprobs": True, "top_logprobs": 5, "kv_transfer_params": params}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body | fields, timeout=120)


def best_logprobs(reply):
    (token,) = reply.raise_for_status().json()["choices"][0]["logprobs"]["content"]
    return np.array([each["logprob"] for each in token["top_logprobs"]])


def prefill(pair, seed):
    reply = ask(pair.prefill, seed, {"do_remote_decode": True})
    return reply.raise_for_status().json()["kv_transfer_params"]


def test_the_kv_of_an_image_moves_and_gives_one_servers_answer(pair):
    wanted, other = (best_logprobs(ask(pair.decode, seed, cache_salt="alone")) for seed in (1, 4))
    handed = best_logprobs(ask(pair.decode, 1, prefill(pair, 1)))
    assert abs(handed - wanted).max() < abs(other - wanted).max() / 4
    assert pair.decode.num_received() == 196 + len("What?") - 1


def test_a_ticket_for_another_image_is_a_failed_load(pair):
    assert ask(pair.decode, 3, prefill(pair, 2)).status_code == 500
    assert pair.decode.num_failures("bad_ticket") == 1


def test_an_image_that_vllm_names_by_a_counter_is_computed_by_decode(tmp_path):
    with serving(tmp_path, "--no-enable-prefix-caching", "--mm-processor-cache-gb", "0") as pair:
        wanted = best_logprobs(ask(pair.decode, 1))  # Decode's counter is now ahead of prefill's.
        assert best_logprobs(ask(pair.decode, 1, prefill(pair, 1))) == pytest.approx(wanted)
        assert pair.decode.num_received() == 0
