from types import SimpleNamespace

from kvferry.engine.speeds import Speeds

TOKEN_BYTES = 128 << 10


def test_a_link_that_is_slower_than_the_model_is_used_only_for_little_and_is_tried_again():
    now = SimpleNamespace(s=100.0)
    speeds = Speeds(TOKEN_BYTES, lambda: now.s)
    speeds.note_launch(8192)
    now.s += 0.2
    speeds.note_end()
    for seconds, is_worth in ((0.002, True), (2.0, False)):
        speeds.note_fetch(SimpleNamespace(size_bytes=8192 * TOKEN_BYTES, seconds=seconds))
        assert speeds.is_worth_fetching(8192) == is_worth
    assert speeds.is_worth_fetching(100)
    now.s += 61
    assert speeds.is_worth_fetching(8192)
    assert not speeds.is_worth_fetching(0)
