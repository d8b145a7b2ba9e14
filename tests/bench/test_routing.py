import pytest

from kvferry.bench.routing import compare_policies
from kvferry.bench.trace import read_trace, sample_trace
from kvferry.errors import KVFerryError


def test_kv_aware_finds_more_and_stays_balanced(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text("\n".join(sample_trace(600)))
    rows = {row.system: row.details for row in compare_policies(read_trace(path), 4, 2**18).rows}
    assert rows["kv-aware"]["hit_rate"] > 1.3 * rows["round-robin"]["hit_rate"] > 0
    assert rows["kv-aware"]["most_computed_tokens_over_mean"] < 1.25
    assert rows["round-robin"]["most_requests_over_mean"] == 1


def test_a_trace_without_prefixes_is_refused(tmp_path):
    (path := tmp_path / "trace.csv").write_text("ContextTokens,GeneratedTokens\n100,5\n")
    with pytest.raises(KVFerryError, match="no hash_ids"):
        compare_policies(read_trace(path), 4, 2**18)
