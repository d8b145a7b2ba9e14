import random

import pytest

from tests.e2e.servers import Servers
from tests.tiny_models import save_tiny_model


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
