from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="package")
def gemma(tmp_path_factory):
    """Windowed and full layers."""
    return save_tiny_model(tmp_path_factory.mktemp("gemma"), "gemma3_text")


@pytest.fixture
def background():
    with ThreadPoolExecutor(16) as threads:
        yield threads.submit
