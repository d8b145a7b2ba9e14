import numpy as np
import pytest
import torch

from kvferry.memory import Device, KVMemory
from kvferry.memory.address_table import AddressTable
from kvferry.memory.checksum import MASK
from kvferry.memory.copier import Copier
from kvferry.memory.grid import make_grids
from kvferry.memory.route import Stretch, find_routes

pytestmark = pytest.mark.gpu


class Sides:
    """Head-major pages of 16 tokens to copy from, and token-major pages of 24 to copy to."""

    def __init__(self, their_reach=8):
        self.theirs = torch.randn(2, 8, 4, 16, 32, device="cuda")
        self.ours = torch.zeros(2, 8, 24, 4, 32, device="cuda").transpose(2, 3)
        ours, theirs = (make_grids(KVMemory.from_tensors([t]).layouts) for t in self.tensors)
        [[self.route]] = find_routes(ours, [theirs], 0)
        sizes = self.ours.nbytes, self.theirs.nbytes - (8 - their_reach) * self.theirs[0, 0].nbytes
        starts = (each.data_ptr() for each in self.tensors)
        tables = (AddressTable([(at, at + n, 0)]) for at, n in zip(starts, sizes, strict=True))
        self.copier = Copier(Device.parse("cuda"), own_stream=True)
        self.copiers = self.copier.for_routes(*tables)
        torch.cuda.synchronize()

    @property
    def tensors(self):
        return self.ours, self.theirs

    def copy(self, *plan):
        launched = self.copiers.launch(plan)
        while not all(each.query() for each in launched):
            pass
        return sum(each.checksum for each in launched) & MASK if launched else None


def tokens_of(tensor, pages):
    return torch.cat([tensor[:, page] for page in pages], dim=2)


def test_a_prepared_copy_gives_the_bytes_and_the_checksum_of_a_plain_one():
    sides, ours, theirs = Sides(), np.array([7, 1, 4]), np.array([5, 0, 3, 6])
    head = Stretch(sides.route, range(5), None, theirs, 0)
    body = Stretch(sides.route, range(5, 61), ours, theirs, 0)
    expected = sides.copier.checksum(Stretch(sides.route, range(61), None, theirs, 0).rows()[1])
    for _ in range(3):
        sides.copier.wake()
        assert sides.copy(head, body) == expected & MASK
    landed = tokens_of(sides.ours, ours)
    assert torch.equal(landed[:, :, 5:61], tokens_of(sides.theirs, theirs)[:, :, 5:61])
    assert sides.ours.count_nonzero() == landed[:, :, 5:61].count_nonzero()


@pytest.mark.parametrize(("our_page", "their_page"), [(8, 0), (0, 6), (-1, 0), (0, -1)])
def test_a_page_that_is_out_of_reach_launches_nothing(our_page, their_page):
    sides = Sides(their_reach=6)
    good = Stretch(sides.route, range(16), np.array([2]), np.array([5]), 0)
    bad = Stretch(sides.route, range(16), np.array([our_page]), np.array([their_page]), 0)
    assert sides.copy(good, bad) is None
    sides.copier.synchronize()
    assert not sides.ours.any()
    assert sides.copy(good) is not None
    assert torch.equal(sides.ours[:, 2, :, :16], sides.theirs[:, 5])
