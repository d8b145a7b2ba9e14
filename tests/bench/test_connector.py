import pytest

from kvferry.bench.connector_blocks import bench_blocks
from kvferry.bench.vllm_systems import read_metric
from kvferry.errors import KVFerryError
from kvferry.memory import HOST


def test_blocks_are_timed_in_both_layouts():
    rows = bench_blocks(HOST, [32], repeats=1).rows
    assert {"kvferry, LBHNC", "kvferry, LBNHC"} <= {row.system for row in rows}


def test_a_prompt_must_fill_its_blocks():
    with pytest.raises(KVFerryError, match="multiple of 16"):
        bench_blocks(HOST, [40], repeats=1)


def test_a_metric_is_summed_over_the_samples_that_match():
    text = 'a{x="1",y="1"} 2.0\na{x="1",y="2"} 3.0\na{x="2"} 7.0\na_total{x="1"} 11.0\n'
    assert (read_metric(text, "a", x="1"), read_metric(text, "b")) == (5, 0)
