import json

import pytest

from kvferry.memory import LayerGroup
from kvferry.replay.fleet import ANY_MODEL, FleetConfig
from kvferry.replay.sample import sample_trace
from kvferry.replay.sweep import sweep
from kvferry.replay.trace import Trace

PAGE = 512
SHAPE = {"num_heads": 1, "head_dim": 1, "dtype": "uint8", "num_buffers": 1}
WINDOW = LayerGroup(layers=(1,), window=600, **SHAPE)
STATE = LayerGroup(layers=(2,), state=True, **SHAPE | {"head_dim": 300})
MODELS = {
    "full": ANY_MODEL,
    "window": (*ANY_MODEL, WINDOW),
    "hybrid": (*ANY_MODEL, STATE),
    "state": (STATE,),
}


@pytest.fixture
def play(tmp_path):
    def play(lines, cache_tokens=None, **options):
        (path := tmp_path / "trace.jsonl").write_text("\n".join(lines))
        with Trace(path) as trace:
            config = FleetConfig(**{"tokens_per_page": PAGE, "eviction": "lru"} | options)
            return sweep(trace, config, [cache_tokens])[0]

    return play


def prompts(*texts, output_length=0):
    """A letter stands for a page. Each prompt ends with one more token, which is its own."""
    return [
        json.dumps(
            {"input_length": len(t) * PAGE + 1, "output_length": output_length, "hash_ids": list(t)}
        )
        for t in texts
    ]


def hit_pages(outcome):
    counts = outcome.prompt_tokens
    return {name: count / PAGE for name, count in counts.items() if count and name != "computed"}


def test_a_prefix_comes_from_the_peer_that_holds_most(play):
    outcome = play(prompts("ab", "abcd", "abcde", "abcdef"), num_workers=3, policy="round-robin")
    assert hit_pages(outcome) == {"peer": 2 + 4 + 3, "device": 2}
    assert [work.computed_tokens // PAGE for work in outcome.workers] == [3, 2, 1]


def test_a_peer_is_not_asked_for_a_small_part_of_the_work(play):
    assert not play(prompts("a", "a" + "b" * 20), num_workers=2, policy="round-robin").hit_tokens


def test_kv_aware_routing_keeps_a_conversation_on_its_worker(play):
    lines = prompts("abc", "xyz", "xyzw", "abcd")
    assert hit_pages(play(lines, num_workers=2)) == {"device": 6}
    assert hit_pages(play(lines, num_workers=2, policy="round-robin")) == {"peer": 6}


def test_what_the_device_evicts_comes_back_from_the_host_or_the_store(play):
    lines = prompts("abc", "xyz", "abc")
    assert hit_pages(play(lines, 4 * PAGE)) == {}
    assert hit_pages(play(lines, 4 * PAGE, host_cache_tokens=8 * PAGE)) == {"host": 3}
    assert hit_pages(play(lines, 4 * PAGE, store_tokens=8 * PAGE)) == {"store": 3}


def test_a_full_store_loses_the_end_of_a_prompt_and_answers_take_room_in_it(play):
    options = {"cache_tokens": 4 * PAGE, "store_tokens": 6 * PAGE}
    assert hit_pages(play(prompts("abc", "xyz", "abc"), **options)) == {"store": 2}
    long_answers = prompts("abc", "xyz", "abc", output_length=PAGE)
    assert hit_pages(play(long_answers, **options)) == {"store": 1}


def test_state_is_fetched_only_where_a_prompt_ended(play):
    options = {"groups": MODELS["hybrid"], "num_workers": 2, "policy": "round-robin"}
    assert hit_pages(play(prompts("abc", "abcd"), **options)) == {"peer": 3}
    assert hit_pages(play(prompts("abc", "abd"), store_tokens=None, **options)) == {}


@pytest.mark.parametrize("groups", MODELS.values(), ids=MODELS)
def test_every_tier_adds_hits_for_every_kind_of_model(play, groups):
    options = {"groups": groups, "num_workers": 2, "policy": "round-robin", "cache_tokens": 2**15}
    rates = []
    for more in ({}, {"host_cache_tokens": 2**15}, {"store_tokens": 2**21}):
        options |= more
        rates.append((outcome := play(sample_trace(200), **options)).hit_rate)
    assert 0 < rates[0] < rates[1] < rates[2]
    assert all(outcome.prompt_tokens.values())
    assert sum(outcome.prompt_tokens.values()) == sum(w.input_tokens for w in outcome.workers)


def test_an_unlimited_cache_loses_nothing_when_prompts_part_inside_a_page(play):
    rows = [
        {"chat_id": 0, "input_length": PAGE + 1, "hash_ids": [*range(31), 100 + row % 50]}
        for row in range(100)
    ]
    assert hit_pages(play(map(json.dumps, rows))) == {"device": 50}
