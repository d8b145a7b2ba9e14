from contextlib import ExitStack, closing

import pytest

from tests.store.ranks import StoreRank


@pytest.fixture
def location(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def rank(location):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(StoreRank(location, **options)))
