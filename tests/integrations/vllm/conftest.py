from contextlib import ExitStack, closing

import pytest

from tests.integrations.vllm.engines import Engine


@pytest.fixture
def engine():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Engine(**options)))
