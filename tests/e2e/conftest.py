import random

import pytest

from tests.e2e.servers import Servers
from tests.tiny_models import save_tiny_model
from tests.tiny_tokenizers import AGENT_TEMPLATE, edit_tokenizer


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def servers(tmp_path, tiny_model):
    with Servers(tmp_path, tiny_model) as started:
        yield started


@pytest.fixture(scope="module")
def shared_servers(tmp_path_factory, tiny_model):
    with Servers(tmp_path_factory.mktemp("servers"), tiny_model) as started:
        yield started


@pytest.fixture
def new_prompt(request):
    """Makes prompts that no other test sends, and that are the same in every run."""
    generator = random.Random(request.node.name)
    return lambda num_tokens: generator.choices(range(256), k=num_tokens)


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """Its template writes tools and reasoning, and their markers are tokens, as Qwen's are."""
    folder = save_tiny_model(tmp_path_factory.mktemp("agent"))
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    return edit_tokenizer(folder, added=markers, chat_template=AGENT_TEMPLATE)


@pytest.fixture(scope="module")
def deployments(shared_servers, agent_model):
    """By name: one worker, and a pair whose every prompt is handed off. Steps are short."""
    flags = "--max-batch-tokens", 96, "--max-batch-size", 8
    alone = shared_servers.worker("both", *flags, model=agent_model)
    routing = "--local-prefill-tokens", 0
    router, *_ = shared_servers.pair(*flags, model=agent_model, routing=routing)
    return {"colocated": alone, "pair": router}


@pytest.fixture(params=["colocated", "pair"])
def server(request, deployments):
    server = deployments[request.param]
    yield server
    server.wait_clean()
    assert not any(worker.handoffs.recomputed for worker in server.workers())


@pytest.fixture
def client(server):
    import openai

    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as client:
        yield client
