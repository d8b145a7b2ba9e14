from contextlib import ExitStack, closing

import pytest

from tests.handoff.ranks import Rank
from tests.remote import Remote


@pytest.fixture
def rank():
    """Makes ranks, here or with `remote=True` in processes of their own, and closes them."""
    with ExitStack() as stack:

        def make(remote=False, **options):
            return stack.enter_context(
                Remote(Rank, **options) if remote else closing(Rank(**options))
            )

        yield make
