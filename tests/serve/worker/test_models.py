"""Hybrid, latent-attention and multimodal models in real workers, against transformers' tokens."""

from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from kvferry.cache import KVCacheManager
from kvferry.engine.lifecycle import Lifecycle
from kvferry.handoff.network import Network
from kvferry.memory.pool import find_pool
from tests.serve.worker.harness import CHAT, GREEDY, prompt_of, running
from tests.tiny_models import HYBRIDS, MODERN, reference_logits, save_tiny_model

OPTIONS = {"max_batch_tokens": 24, "max_batch_size": 8, "cache_tokens": 16384}
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


class Fleet:
    def __init__(self, model, both, prefill, decode):
        self.model, self.both, self.prefill, self.decode = model, both, prefill, decode
        self.has_state = any(group.state for group in both.parts.groups)

    def best_tokens(self, prompt, tokens):
        """transformers' greedy token after the prompt, and after each of these but the last."""
        return reference_logits(self.model, prompt + tokens[:-1])[-len(tokens) :].argmax(1).tolist()

    def ask(self, split, prompt, **fields):
        """Check that the reply is transformers'. Returns it, and how many tokens were cached."""
        body = GREEDY | {"prompt": prompt} | fields
        reply = self.decode.post(self.prefill.prefill(body)) if split else self.both.post(body)
        assert reply.status_code == 200, reply.text
        choices = [choice["token_ids"] for choice in reply.json()["choices"]]
        assert choices == [self.best_tokens(prompt, choices[0])] * fields.get("n", 1)
        return choices[0], reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module", params=MODERN)
def model(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module", params=DEVICES)
def workers(request, model):
    options = OPTIONS | {"device": request.param}
    with (
        running(model, host_cache_size=8 << 20, **options) as both,
        running(model, "prefill", **options) as prefill,
        running(model, "decode", **options) as decode,
    ):
        yield both, prefill, decode


@pytest.fixture
def fleet(model, workers):
    for worker in workers:
        worker.admin("/cache/clear")
    yield Fleet(model, *workers)
    for worker in workers:
        worker.wait_until_clean()


@pytest.fixture(params=["colocated", "handed off"])
def split(request, fleet):
    recomputed = fleet.decode.status.handoffs.recomputed
    yield request.param == "handed off"
    assert fleet.decode.status.handoffs.recomputed == recomputed


def test_chunked_prompts_in_mixed_batches_with_several_choices(fleet, split, background):
    asked = [(2, 1), (17, 3), (49, 1), (90, 2)]
    replies = [background(fleet.ask, split, prompt_of(n), n=k, max_tokens=12) for n, k in asked]
    assert [reply.result()[1] for reply in replies] == [0] * len(asked)


def test_prefix_hits_at_the_ends_of_prompts_and_answers_and_at_a_branch(fleet, split):
    prompt = prompt_of(70)
    answer, _ = fleet.ask(split, prompt)
    assert fleet.ask(split, prompt) == (answer, 69)
    # Only the decode worker has seen the answer, and a reply counts the prefill worker's hit.
    assert fleet.ask(split, prompt + answer + prompt_of(9))[1] >= (69 if split else 77)
    # State is not kept in the middle of a prompt until a second prompt parts from it there.
    hits = [fleet.ask(split, prompt[:48] + prompt_of(20, seed))[1] for seed in range(2)]
    assert hits[1] == 48


def test_a_failed_hand_off_is_recomputed_from_nothing(fleet):
    before, copy = fleet.decode.status.handoffs.recomputed, Network.copy

    def copy_with_a_wrong_sum(network, connection, theirs, plan, ended):
        return copy(network, connection, theirs, plan, lambda checksum: ended(checksum ^ 1))

    with mock.patch.object(Network, "copy", copy_with_a_wrong_sum):
        fleet.ask(True, prompt_of(40))
    handoffs = fleet.decode.status.handoffs
    assert (handoffs.recomputed, set(handoffs.failures)) == (before + 1, {"corrupt"})


@pytest.mark.parametrize("role", ["both", "decode"])
def test_preemption_does_not_change_the_answer(fleet, role):
    """One worker suspends to its host tier, and the other has none, so it computes again."""
    worker, resize, preempt = getattr(fleet, role), KVCacheManager.resize_context, Lifecycle.preempt
    preemptions, full_at = worker.status.preemptions, [43, 46]

    # The cache stays full until the preemption. On a GPU the scheduler asks twice, because it
    # first waits for the step in flight.
    def sometimes_full(cache, sequence, num_tokens):
        return num_tokens not in full_at[:1] and resize(cache, sequence, num_tokens)

    def make_room(lifecycle, choice):
        del full_at[0]
        preempt(lifecycle, choice)

    with (
        mock.patch.object(KVCacheManager, "resize_context", sometimes_full),
        mock.patch.object(Lifecycle, "preempt", make_room),
    ):
        fleet.ask(role == "decode", prompt_of(40))
    assert worker.status.preemptions == preemptions + 2


def test_wrong_pages_in_any_group_would_change_the_tokens(fleet):
    for seed, group in enumerate(fleet.both.parts.groups):
        answer, _ = fleet.ask(False, prompt := prompt_of(30, seed))
        overwrite(fleet.both, group)
        assert fleet.both.tokens(GREEDY | {"prompt": prompt}) != answer


def test_only_hybrids_keep_state_and_latent_attention_keeps_only_its_latent(model, fleet):
    kind, groups = AutoConfig.from_pretrained(model).model_type, fleet.both.parts.groups
    assert fleet.has_state == (kind in HYBRIDS) == bool(fleet.both.status.state_tokens)
    if kind.startswith("deepseek"):
        assert [group.token_bytes for group in groups] == [4 * (32 + 8) * 4]


def test_an_image_is_refused(fleet):
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "a"}}]
    reply = fleet.both.post({"messages": [{"role": "user", "content": parts}]}, CHAT)
    assert reply.status_code == 400
    assert "only text is supported, not a part of type 'image_url'" in reply.text


def test_yarn_serves_past_the_length_that_the_config_states(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    model = save_tiny_model(tmp_path, "qwen3", max_position_embeddings=32, rope_parameters=rope)
    with running(model) as worker:
        Fleet(model, worker, None, None).ask(False, prompt_of(120))
        assert worker.post(GREEDY | {"prompt": prompt_of(121)}).status_code == 400


def overwrite(worker, group):
    """Fill every page of a group with zeros."""
    memory = worker.parts.engine._scheduler.cache.memory
    (layout,) = (each for each in memory.layouts if each.group == group)
    num_pages = find_pool(layout.bases[0]).size_bytes // layout.page_stride
    for layer in group.layers:
        for buffer in group.all_buffers:
            memory.tensor(layer, buffer.role)[:num_pages].zero_()
    if memory.device.is_cuda:
        torch.cuda.synchronize()
