"""The summary of a load's timings."""

import itertools

import pytest

from kvferry.bench.serve_load import Timing, summarize


def test_a_stall_too_rare_for_the_percentiles_is_reported():
    times = list(itertools.accumulate([0.5, *[0.04] * 250, 9, *[0.04] * 250]))
    summary = summarize([Timing(0, times, ended_at=times[-1], output_tokens=len(times))])
    assert summary["inter_token_p99_ms"] == pytest.approx(40)
    assert summary["inter_token_max_ms"] == pytest.approx(9000)
    assert summary["first_token_max_ms"] == pytest.approx(500)
