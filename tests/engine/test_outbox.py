import pytest

from kvferry.engine import Failed, Token
from kvferry.engine.outbox import Outbox


def token(number, finish_reason=None, is_first=False):
    return Token(0, 0, number, None, finish_reason, 0, is_first)


def test_tokens_are_held_for_a_few_steps_at_most_and_stay_in_order():
    outbox = Outbox((deliveries := []).append)
    for number in range(9):
        outbox.post([], may_hold=True)
        outbox.post([token(number)], may_hold=True)
    outbox.post([], may_hold=False)
    assert [[each.token for each in one] for one in deliveries] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]


@pytest.mark.parametrize(
    "urgent", [token(1, is_first=True), token(1, "stop"), Failed(0, "step_failed", "")]
)
def test_a_first_token_and_an_ending_are_never_held(urgent):
    outbox = Outbox((deliveries := []).append)
    outbox.post([token(0)], may_hold=True)
    outbox.post([urgent], may_hold=True)
    assert deliveries == [[token(0), urgent]]
