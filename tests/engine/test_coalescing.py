import pytest

from kvferry.engine import Failed, Token
from kvferry.engine.coalescing import OutputCoalescer


def token(number, finish_reason=None, is_first=False):
    return Token(0, 0, number, None, finish_reason, 0, is_first)


def test_tokens_are_delayed_for_a_few_steps_at_most_and_stay_in_order():
    coalescer = OutputCoalescer((deliveries := []).append)
    for number in range(9):
        coalescer.post([], may_delay=True)
        coalescer.post([token(number)], may_delay=True)
    coalescer.post([], may_delay=False)
    assert [[each.token for each in one] for one in deliveries] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]


@pytest.mark.parametrize(
    "urgent", [token(1, is_first=True), token(1, "stop"), Failed(0, "step_failed", "")]
)
def test_a_first_token_and_an_ending_are_never_delayed(urgent):
    coalescer = OutputCoalescer((deliveries := []).append)
    coalescer.post([token(0)], may_delay=True)
    coalescer.post([urgent], may_delay=True)
    assert deliveries == [[token(0), urgent]]
