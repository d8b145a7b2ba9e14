"""What a peer says of its memory is checked before anything is mapped by it."""

import itertools
from contextlib import closing, suppress

import msgspec
import numpy as np
import pytest

from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from kvferry.memory.host import host_array
from kvferry.transport import MemoryDescs, TransferOp, TransferRequest, TransferState, messages
from tests.remote import Remote
from tests.transport.owner import MIB, POOLS, Owner, pattern

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def misdescriptions(geometry):
    """The geometry with one number of one extent or backing wrong, or with one of them twice."""
    plain = msgspec.json.decode(msgspec.json.encode(geometry))
    for name in ("extents", "backings"):
        first, *rest = plain[name]
        yield {**plain, name: [first, first, *rest]}
        for at, value in enumerate(first[1:], 1):
            if isinstance(value, list):
                wrong = [[], value[1:], value * 2, value * 4096]
            else:
                wrong = [0, 1, value // 2, value - 1, value + 1, value * 2, value + 2**32, 2**60]
            for each in wrong:
                yield {**plain, name: [[*first[:at], each, *first[at + 1 :]], *rest]}
    device, base, size, chunk_size, ids, reserved = plain["backings"][0]
    for factor in (2, 4096):  # wrong, but in agreement with itself
        extents = [[device, base, base + size * factor]]
        for sizes in (
            (size * factor, chunk_size * factor, ids, reserved * factor),
            (size * factor, 0, ids, 0),
            (size * factor, chunk_size, ids * factor, reserved * factor),
        ):
            yield {"extents": extents, "backings": [[device, base, *sizes]]}


class Misdescriber(Owner):
    def __init__(self):
        super().__init__("local", "theirs")
        self._generations = itertools.count(100)
        self._service = service = self.agent._service
        honest_answer = service._answer

        def answer(request, channel, hello):
            if isinstance(request, messages.Describe):
                channel.send(["Described", self._said])
            else:
                honest_answer(request, channel, hello)

        service._answer = answer

    def count(self):
        return len(list(misdescriptions(self.agent._registry.geometry)))

    def describe(self, index):
        geometry = self.agent._registry.geometry
        told = [*misdescriptions(geometry), msgspec.to_builtins(geometry)]
        self._said = {**told[-1 if index is None else index], "generation": next(self._generations)}
        host_array(self._service._page.base, 8).view(np.int64)[0] = self._said["generation"]


@pytest.mark.parametrize("kind", [*POOLS, pytest.param("cuda-tensor", marks=pytest.mark.gpu)])
def test_a_peer_that_misdescribes_its_memory_never_makes_us_touch_what_is_not_there(kind):
    with closing(Owner("local", "ours")) as ours, Remote(Misdescriber) as theirs:
        here, base = ours.allocate(kind, 4 * MIB)
        there, far = theirs.allocate(kind, 4 * MIB)
        theirs.fill(far, 4 * MIB, seed=2)

        def read(address):
            local, remote = MemoryDescs.on(here, [(base, 8)]), MemoryDescs.on(there, [(address, 8)])
            request = TransferRequest(TransferOp.READ, local, remote, "them")
            return ours.agent.submit_transfer_requests(request).wait(60)

        for index in range(theirs.count()):
            theirs.describe(None)
            ours.load("them", theirs.desc())
            theirs.describe(index)  # to a peer that has mapped the memory, and then to a new one
            assert read(far + 2**30) is not TransferState.IN_PROGRESS
            with suppress(KVFerryError):
                ours.load("them", theirs.desc())
                assert read(far + 2**30) is not TransferState.IN_PROGRESS

        theirs.describe(None)
        ours.load("them", theirs.desc())
        assert read(far) is TransferState.SUCCESS
        assert np.array_equal(ours.read(base, 8), pattern(4 * MIB, 2)[:8])


@pytest.mark.parametrize(
    ("backings", "named"),
    [
        ([[4096, 8192, 8192, [1, 2], 16384]], "2 chunks of 8192 bytes do not make 8192"),
        ([[4096, 8192, 4096, [1, 2], 4096]], "8192 bytes do not fit"),
        ([[4096, 8192, 4096, [1, 2], 0]], "is no pool"),
        ([[4096, 8192, 4096, [1, 2], 8192], [8192, 4096, 4096, [3], 4096]], "overlap"),
    ],
)
def test_a_geometry_that_contradicts_itself_is_refused_by_name(backings, named):
    geometry = {"backings": [[HOST, *backing] for backing in backings]}
    with pytest.raises(msgspec.ValidationError, match=named):
        messages.REPLIES.decode(msgspec.msgpack.encode(["Described", geometry]))
