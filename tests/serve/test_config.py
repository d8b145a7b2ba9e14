from functools import partial

import pytest

from kvferry.errors import KVFerryError
from kvferry.serve.config import WorkerConfig, parse_size
from kvferry.serve.router.config import RouterConfig


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("2GiB", 2 << 30), ("1.5 GB", 1_500_000_000), (" 64kib ", 65_536), ("7B", 7)],
)
def test_sizes_have_decimal_and_binary_units(text, size):
    assert parse_size(text) == size


def test_a_negative_size_is_refused():
    with pytest.raises(KVFerryError, match="'-1GiB' is not a size"):
        parse_size("-1GiB")


@pytest.mark.parametrize("key", ["clé", "a\x01b", "key\n", " key"])
@pytest.mark.parametrize("config", [partial(WorkerConfig, model="m"), RouterConfig])
def test_an_api_key_that_no_header_can_carry_is_refused(config, key):
    with pytest.raises(KVFerryError, match="--api-key must be printable ASCII"):
        config(api_key=key)
