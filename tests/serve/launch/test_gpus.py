import pytest

from kvferry.engine.model import inspect_model
from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device
from kvferry.serve.config import WorkerConfig
from kvferry.serve.launch import worker_configs
from kvferry.serve.launch.gpus import divide_gpus
from tests.tiny_models import save_llama_8b_config

GIB = 2**30


@pytest.fixture(scope="module")
def divide(tmp_path_factory):
    """Shares cards with so many GiB free among workers of Llama-3.1-8B, which weighs 15."""
    facts = inspect_model(save_llama_8b_config(tmp_path_factory.mktemp("llama")), HOST, "bfloat16")

    def divide(free_gib, num_decode=1, colocated=False, **settings):
        config = WorkerConfig(model="llama", **settings)
        cards = {Device("cuda", index): gib * GIB for index, gib in enumerate(free_gib)}
        return divide_gpus(worker_configs(config, 1, num_decode, colocated=colocated), facts, cards)

    return divide


def test_two_workers_on_one_card_pay_for_the_weights_once(divide):
    prefill, decode = divide([80])
    assert prefill.device == decode.device == "cuda:0"
    assert 25 * GIB < prefill.cache_size == decode.cache_size < (80 - 15) / 2 * GIB


def test_workers_spread_over_the_cards_that_have_room(divide):
    workers = divide([80, 10, 80], num_decode=2)
    assert [worker.device for worker in workers] == ["cuda:0", "cuda:2", "cuda:0"]
    extra_bytes = workers[1].cache_size - workers[0].cache_size
    assert extra_bytes / GIB == pytest.approx((80 - 15) / 2, abs=0.1)


def test_a_pair_shares_a_card_where_the_other_card_is_too_small_for_the_weights(divide):
    assert [worker.device for worker in divide([28, 14])] == ["cuda:0", "cuda:0"]


def test_colocated_is_named_only_when_it_would_fit(divide):
    refusal = r"24.0 GiB free.* 15.0 GiB of weights, and each of 2 workers needs .*--colocated"
    with pytest.raises(KVFerryError, match=refusal):
        divide([24])
    assert divide([24], colocated=True)[0].cache_size > 0
    with pytest.raises(KVFerryError, match="use a smaller model"):
        divide([12])


def test_a_cache_that_was_asked_for_is_kept_or_refused(divide):
    assert [worker.cache_tokens for worker in divide([80], cache_tokens=9000)] == [9000, 9000]
    with pytest.raises(KVFerryError, match=r"40.0 GiB of cache; use a cache of at most"):
        divide([80], cache_size=40 * GIB)
