from collections import Counter
from dataclasses import dataclass, field

import pytest

from kvferry.serve.router.policy import Load, Policy
from kvferry.serve.router.prefixes import PromptSketch
from kvferry.serve.router.prefixes.tracker import RecentPrefixes


@dataclass(eq=False)
class Worker:
    load: Load = field(default_factory=lambda: Load(RecentPrefixes(100_000)))


def prompt(*parts):
    """Each part is (token, how many)."""
    return PromptSketch.of_tokens([token for token, count in parts for _ in range(count)])


def test_only_a_shared_beginning_counts_as_cached():
    index = RecentPrefixes(10_000)
    index.add(prompt((1, 64), (2, 64)))
    assert index.uncached_tokens(prompt((1, 64), (2, 64), (3, 5))) == 5
    assert index.uncached_tokens(prompt((1, 64), (3, 64))) == 64
    assert index.uncached_tokens(prompt((3, 64), (2, 64))) == 128
    assert index.uncached_tokens(PromptSketch.of_tokens([1] * 64, salt="other")) == 64


def test_text_is_matched_without_a_tokenizer():
    index = RecentPrefixes(10_000)
    index.add(PromptSketch.of_text(b"a" * 1024))
    assert index.uncached_tokens(PromptSketch.of_text(b"a" * 1024 + b"b" * 40)) == 10


def test_a_full_index_forgets_the_end_of_its_oldest_prompt():
    index = RecentPrefixes(128)
    index.add(prompt((1, 96)))
    index.add(prompt((2, 64)))
    assert index.uncached_tokens(prompt((1, 96))) == 32
    assert index.uncached_tokens(prompt((2, 64))) == 0


def test_round_robin_takes_turns_whatever_the_load():
    workers, policy = [Worker() for _ in range(3)], Policy("round-robin")
    workers[0].load.num_tokens = 10_000
    assert [policy.assign(workers, prompt((1, 64)))[0] for _ in range(6)] == workers * 2


@pytest.mark.parametrize("name", ["least-loaded", "kv-aware"])
def test_a_busy_worker_is_passed_over_even_for_a_hit(name):
    workers, policy = [Worker(), Worker()], Policy(name)
    first, _ = policy.assign(workers, prompt((1, 640)))
    first.load.num_tokens = 4000
    assert policy.assign(workers, prompt((1, 640))) == (workers[1], 640)


def test_kv_aware_follows_conversations_but_spreads_a_common_system_prompt():
    workers, policy = [Worker() for _ in range(4)], Policy("kv-aware")
    openings = [((0, 512), (user, 2048)) for user in range(1, 41)]
    homes = [policy.assign(workers, prompt(*opening))[0] for opening in openings]
    assert min(Counter(homes)[worker] for worker in workers) >= 8
    for opening, home in zip(openings, homes, strict=True):
        assert policy.assign(workers, prompt(*opening, (99, 64))) == (home, 64)
