import pytest

from kvferry.errors import KVFerryError
from kvferry.serve.config import WorkerConfig, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("2GiB", 2 << 30), ("1.5 GB", 1_500_000_000), (" 64kib ", 65_536), ("7B", 7)],
)
def test_sizes_have_decimal_and_binary_units(text, size):
    assert parse_size(text) == size


def test_options_take_sizes_with_units_and_none_for_the_default():
    config = WorkerConfig.from_options({"model": "m", "cache_size": "1MiB", "dtype": None})
    assert (config.cache_size, config.dtype) == (1 << 20, "auto")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"cache_size": "-1GiB"}, "'-1GiB' is not a size"),
        ({"cache_size": 1, "cache_tokens": 1}, "not both"),
        ({"tokens_per_page": 0}, "--tokens-per-page cannot be 0"),
        ({"lease_s": float("nan")}, "--lease-s cannot be nan"),
        ({"transport": "rdma"}, "--transport cannot be 'rdma'.*auto, local, tcp, nixl"),
        ({"colour": "red"}, "unknown field `colour`"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(KVFerryError, match=named):
        WorkerConfig.from_options({"model": "m"} | options)
