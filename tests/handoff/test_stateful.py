"""Any order of right and wrong calls, on ranks that hand off to each other and to themselves."""

import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvferry.handoff import Cause, Receipt
from tests.handoff.ranks import Gate, Rank, prompt

pytestmark = pytest.mark.usefixtures("small_probe")

NUM_PAGES, PAGE_TOKENS = 24, (8, 12)
FIRST_WRITABLE = 12
"""The engines write their own KV below this page, and receive from it on."""
LENGTHS = 30, 24, 5, 0
ENDS = st.sampled_from([40, 30, 24, 13, 8, 1, 0, -1])
PICKS = st.integers(0, 50)
PAGES = st.lists(st.integers(FIRST_WRITABLE, NUM_PAGES - 1), min_size=4, max_size=4)
MISTAKES = st.none() | st.sampled_from(["past the end", "short", "hole", "two lists", "other id"])


@dataclass(eq=False)
class Request:
    source: Rank
    receiver: Rank
    seed: int
    ticket: str
    offer: int | None = None
    intake: int | None = None
    start: int | None = None
    """Set once `receive` has been accepted."""
    is_doomed: bool = False
    is_checked: bool = False

    @property
    def num_tokens(self):
        return LENGTHS[self.seed]

    @property
    def held_pages(self):
        """Each source holds every prompt from the start, so offers of one prompt share pages."""
        return [[[7, 5, 4, 6], [3, 1, 2], [0], []][self.seed]]


def mistaken(mistake, handoff, pages):
    changed = {
        "short": [pages[0][:1]],
        "hole": [[-1] * len(pages[0])],
        "past the end": [[page + 10**6 for page in pages[0]]],
        "two lists": pages * 2,
    }
    return handoff ^ (mistake == "other id"), changed.get(mistake, pages)


class Engines(RuleBasedStateMachine):
    def __init__(self, ranks, outcomes):
        super().__init__()
        self.ranks, self.outcomes = ranks, outcomes
        self.requests, self.gates = [], []
        self.named = {each: set() for each in ranks}
        for each in ranks:
            each.reset()
            for seed in range(len(LENGTHS)):
                request = Request(each, each, seed, "")
                each.write(request.held_pages, request.num_tokens, seed)
        self.before = {each: self.pages_of(each).clone() for each in ranks}

    @staticmethod
    def pages_of(rank):
        return torch.stack([*rank.tensors[0]], 1).view(torch.int32)

    def pick(self, number):
        return self.requests[number % len(self.requests)]

    def event(self, is_slow):
        self.gates += [Gate()] * is_slow
        return self.gates[-1] if is_slow else None

    @initialize(seed=st.integers(0, 3))
    def begin(self, seed):
        self.issue(0, 1, seed)

    @precondition(lambda self: len(self.requests) < 5)
    @rule(source=st.integers(0, 1), receiver=st.integers(0, 1), seed=st.integers(0, 3))
    def issue(self, source, receiver, seed):
        source, receiver = self.ranks[source], self.ranks[receiver]
        ticket = source.tx.issue(prompt(LENGTHS[seed], seed))
        self.requests.append(Request(source, receiver, seed, ticket))

    @rule(request=PICKS)
    def offer(self, request):
        if (request := self.pick(request)).offer is None:
            request.offer = request.source.tx.offer(request.ticket)

    @rule(request=PICKS)
    def expect(self, request):
        if (request := self.pick(request)).intake is None:
            tokens = prompt(request.num_tokens, request.seed)
            request.intake = request.receiver.tx.expect(request.ticket, tokens)

    @rule(request=PICKS, end=ENDS, is_slow=st.booleans(), mistake=MISTAKES)
    def publish(self, request, end, is_slow, mistake):
        self.offer(request)
        request = self.pick(request)
        offer, pages = mistaken(mistake, request.offer, request.held_pages)
        try:
            request.source.tx.publish(offer, pages, end, self.event(is_slow))
        except ValueError:
            assert mistake or end < 0
        else:
            request.is_doomed |= mistake == "past the end"

    @rule(
        request=PICKS,
        pages=PAGES,
        start=st.sampled_from([0, 0, 0, 3, 12, 24, 30, -1]),
        is_slow=st.booleans(),
        mistake=MISTAKES,
    )
    def receive(self, request, pages, start, is_slow, mistake):
        self.expect(request)
        request = self.pick(request)
        receiver, (intake, pages) = request.receiver, mistaken(mistake, request.intake, [pages])
        try:
            with warnings.catch_warnings(action="ignore"):
                receiver.tx.receive(intake, pages, start, self.event(is_slow))
        except ValueError:
            return
        if request.start is None:
            request.start = start
            request.is_doomed |= mistake == "past the end"
            receiver.sequences[intake] = pages, request.num_tokens, request.seed
            size = receiver.shape[2]
            self.named[receiver].update(pages[0][start // size : -(-request.num_tokens // size)])

    @rule(request=PICKS, how=st.sampled_from(["source", "receiver", "decline", None, None]))
    def give_up(self, request, how):
        request = self.pick(request)
        if how == "source" and request.offer is not None:
            request.source.cancel(request.offer)
        elif how == "receiver" and request.intake is not None:
            request.receiver.cancel(request.intake)
        elif how == "decline":
            request.receiver.tx.decline(request.ticket)
        else:
            return
        request.is_doomed = True

    @rule()
    def open_gates(self):
        while self.gates:
            self.gates.pop().open()

    @rule()
    def poll(self):
        """KV must be right when it is reported, for the engine may reuse its pages after that."""
        for request in self.requests:
            if request.intake in request.receiver.poll().received:
                self.check(request)

    @rule(request=PICKS)
    def finish(self, request):
        """Make the calls that are left, rightly. Only a hand-off that was given up on may fail."""
        self.open_gates()
        self.publish(request, 40, False, None)
        self.expect(request)
        number, request = request, self.pick(request)
        if request.start is None:
            for other in self.requests:  # these may hold the pages that are about to be named
                if other.start is not None:
                    self.finish(self.requests.index(other))
            self.receive(number, [14, 12, 23, 13], 0, False, None)
        outcome = request.receiver.outcome(request.intake)
        self.poll()
        sent = request.source.outcome(request.offer)
        self.outcomes.add(getattr(outcome, "cause", Receipt))
        assert request.is_doomed or (type(outcome), type(sent)) == (Receipt, Receipt), outcome

    def check(self, request):
        if not request.is_checked:
            assert request.receiver.holds(request.intake, request.start)
            receipt = request.receiver.progress.received[request.intake]
            assert receipt.num_tokens == request.num_tokens - request.start
            request.is_checked = True

    def teardown(self):
        for number in range(len(self.requests)):
            self.finish(number)
        for each in self.ranks:
            others = np.setdiff1d(range(NUM_PAGES), list(self.named[each]))
            assert torch.equal(self.pages_of(each)[others], self.before[each][others])
            seen = each.poll()
            assert sorted(seen.released) == sorted([*seen.received, *seen.sent, *seen.failed])


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_any_order_of_right_and_wrong_calls(rank, transport):
    options = {"layers": range(1), "num_pages": NUM_PAGES, "transport": transport}
    ranks, outcomes = [rank(tokens_per_page=size, **options) for size in PAGE_TOKENS], set()
    run_state_machine_as_test(
        lambda: Engines(ranks, outcomes),
        settings=settings(
            max_examples=25,
            stateful_step_count=25,
            deadline=None,
            derandomize=True,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert {Receipt} < outcomes <= {Receipt, Cause.CANCELLED, Cause.COPY_FAILED}
