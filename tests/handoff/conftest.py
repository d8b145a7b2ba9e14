from contextlib import ExitStack, closing

import pytest

from tests.handoff.ranks import SMALL_PROBE_BYTES, Rank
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


@pytest.fixture(scope="module")
def small_probe():
    """Ranks start and meet sooner. Peers must agree on it, so it suits ranks of this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvferry.handoff.trial.PROBE_BYTES", SMALL_PROBE_BYTES)
        yield


@pytest.fixture(scope="module")
def _shared_pair(small_probe):
    with closing(Rank()) as source, closing(Rank()) as receiver:
        yield source, receiver


@pytest.fixture
def pair(_shared_pair):
    """A source and a receiver that a module's tests share, with nothing open and nothing held."""
    yield _shared_pair
    for each in _shared_pair:
        for handoff in each.sequences:
            each.cancel(handoff)
            each.outcome(handoff)
        each.reset()
