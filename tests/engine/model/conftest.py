import functools

import pytest

from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model of some type, made once."""
    return functools.cache(lambda kind: save_tiny_model(tmp_path_factory.mktemp(kind), kind))
