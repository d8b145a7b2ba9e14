import pytest

from kvferry.bench.routing import compare_policies
from kvferry.errors import KVFerryError
from kvferry.replay.sample import sample_trace
from kvferry.replay.trace import Trace


def test_kv_aware_finds_more_and_stays_balanced(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text("\n".join(sample_trace(600)))
    with Trace(path) as trace:
        rows = {row.system: row.details for row in compare_policies(trace, 4, 2**18).rows}
    own = {name: row["hit_rate"] - row["peer_hit_rate"] for name, row in rows.items()}
    assert own["kv-aware"] > 1.3 * own["round-robin"] > 0
    assert rows["kv-aware"]["hit_rate"] > rows["round-robin"]["hit_rate"] > own["round-robin"]
    assert rows["kv-aware"]["most_computed_tokens_over_mean"] < 1.25
    assert rows["round-robin"]["most_requests_over_mean"] == 1


def test_a_trace_without_prefixes_is_refused(tmp_path):
    (path := tmp_path / "trace.csv").write_text("ContextTokens,GeneratedTokens\n100,5\n")
    with Trace(path) as trace, pytest.raises(KVFerryError, match="no hash_ids"):
        compare_policies(trace, 4, 2**18)
