import os
from types import SimpleNamespace

import pytest

from kvferry.engine.pacing import Pacer, make_seats


@pytest.fixture
def card():
    """Two prefill workers and a decode worker on one GPU, with a clock that the test moves."""
    card, seats = SimpleNamespace(now_s=100.0), make_seats(3)
    card.prefill, card.other, card.decode = (Pacer(one, 0.1, lambda: card.now_s) for one in seats)
    os.close(seats[0].fd)
    return card


def gap_ms(card):
    card.decode.note_decode_step()
    for waited_ms in range(1000):
        if card.decode.may_decode():
            return waited_ms
        card.now_s += 0.001001
    return None


def test_the_gap_grows_with_the_backlog_up_to_a_limit(card):
    gaps = {}
    for backlog in (0, 6, 10, 1000, 1):
        card.prefill.show_backlog(backlog)
        gaps[backlog] = gap_ms(card)
    assert gaps == {0: 0, 6: 0, 10: 40, 1000: 100, 1: 0}


def test_the_backlogs_of_other_workers_add_up_and_a_workers_own_does_not_count(card):
    for pacer in (card.prefill, card.other, card.decode):
        pacer.show_backlog(5)
    assert gap_ms(card) == 40


def test_a_worker_that_died_with_a_backlog_soon_slows_nobody(card):
    card.prefill.show_backlog(1000)
    card.now_s += 2
    assert gap_ms(card) == 0
