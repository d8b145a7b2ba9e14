import pytest

from kvferry.errors import KVFerryError
from kvferry.serve.config import WorkerConfig
from kvferry.serve.launch import worker_configs


@pytest.mark.parametrize(
    "addresses",
    [
        ["tcp://[::1]:5557", "tcp://[::1]:5558", "tcp://[::1]:5559"],
        ["ipc:///run/events", "ipc:///run/events_1", "ipc:///run/events_2"],
        [None, None, None],
    ],
)
def test_each_worker_publishes_events_on_an_address_of_its_own(addresses):
    configs = worker_configs(WorkerConfig(model="llama", kv_events=addresses[0]), 2, 1)
    assert [config.role for config in configs] == ["prefill", "prefill", "decode"]
    assert [config.kv_events for config in configs] == addresses


@pytest.mark.parametrize("counts", [(0, 1), (1, 0), (1, 10**9)])
def test_impossible_counts_of_workers_are_refused(counts):
    with pytest.raises(KVFerryError, match="must be from 1 to"):
        worker_configs(WorkerConfig(model="llama"), *counts)


def test_colocated_workers_may_be_asked_for_with_no_prefill_worker():
    configs = worker_configs(WorkerConfig(model="llama"), 0, 2, colocated=True)
    assert [config.role for config in configs] == ["both", "both"]


@pytest.mark.parametrize("num_prefill", [-1, 2])
def test_colocated_workers_refuse_a_count_of_prefill_workers(num_prefill):
    with pytest.raises(KVFerryError, match="--colocated has no prefill workers"):
        worker_configs(WorkerConfig(model="llama"), num_prefill, colocated=True)
