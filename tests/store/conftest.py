import secrets
from contextlib import ExitStack, closing

import pytest

from tests.store.ranks import StoreRank
from tests.store.s3_server import BUCKET, WEED, S3Server, use_endpoint

_FOR_EVERY_MEDIUM = {"test_store.py", "test_inspection.py"}
"""`make test-s3` runs these files with a bucket for their `location`."""


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with closing(S3Server(tmp_path_factory.mktemp("s3"))) as server:
        server.make_bucket()
        yield server


@pytest.fixture
def s3_location(s3_server, monkeypatch):
    use_endpoint(monkeypatch)
    return f"s3://{BUCKET}/{secrets.token_hex(8)}"


@pytest.fixture
def location(request, tmp_path):
    if WEED and request.path.name in _FOR_EVERY_MEDIUM:
        return request.getfixturevalue("s3_location")
    return tmp_path / "store"


@pytest.fixture
def rank(location):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(StoreRank(location, **options)))
