"""What a peer says of its memory is checked before anything is mapped by it."""

import itertools
from contextlib import closing, suppress

import msgspec
import numpy as np
import pytest

from kvferry.errors import KVFerryError
from kvferry.memory import HOST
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
            if isinstance(value, str):
                wrong = {"pool", "vmm", "allocation"} - {value}
            elif isinstance(value, list):
                wrong = [[], value[1:], value * 2, value * 4096]
                wrong += [[number + by for number in value] for by in (-1, 1, 2**21, 2**32)]
            else:
                wrong = [0, 1, value // 2, value - 1, value + 1, value * 2, value + 2**32, 2**60]
            for each in sorted(wrong):
                yield {**plain, name: [[*first[:at], each, *first[at + 1 :]], *rest]}
    device, kind, base, reserved, ids, sizes = plain["backings"][0]
    for factor in (2, 4096):  # wrong, but in agreement with itself
        extents = [[device, base, base + sum(sizes) * factor]]
        for other_kind, *chunks in (
            (kind, ids, [size * factor for size in sizes]),
            ("allocation", ids[:1], [sum(sizes) * factor]),
            (kind, ids * factor, sizes * factor),
        ):
            backing = [device, other_kind, base, reserved * factor, *chunks]
            yield {"extents": extents, "backings": [backing]}


class Misdescriber(Owner):
    def __init__(self):
        super().__init__("local", "theirs")
        self._generations = itertools.count(100)

        honest_answer = self.agent._backend.answer

        async def answer(link, request):
            reply, fds = await honest_answer(link, request)
            return ["Described", self._said] if isinstance(
                request, messages.Describe
            ) else reply, fds

        self.agent._backend.answer = answer

    def count(self):
        return len(list(misdescriptions(self.agent._home.registry.geometry)))

    def describe(self, index):
        geometry = self.agent._home.registry.geometry
        told = [*misdescriptions(geometry), msgspec.to_builtins(geometry)]
        self._said = {**told[-1 if index is None else index], "generation": next(self._generations)}
        self.agent._backend.board.show_generation(self._said["generation"])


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
        ([["pool", 4096, 16384, [1, 2], [8192]]], "2 chunks have 1 sizes"),
        ([["pool", 4096, 4096, [1, 2], [4096, 4096]]], "8192 bytes do not fit"),
        ([["vmm", 4096, 8192, [1, 2], [4096, 4096]]], "outside a pool"),
        ([["pool", 4096, 8192, [1], [8192]], ["pool", 8192, 4096, [3], [4096]]], "overlap"),
    ],
)
def test_a_geometry_that_contradicts_itself_is_refused_by_name(backings, named):
    geometry = {"backings": [[HOST, *backing] for backing in backings]}
    with pytest.raises(msgspec.ValidationError, match=named):
        msgspec.msgpack.decode(
            msgspec.msgpack.encode(["Described", geometry]), type=messages.OnLink
        )
