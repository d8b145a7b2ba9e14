"""Each test runs on the host loops, on the Triton kernels in Triton's interpreter, and on CUDA."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from kvferry.memory import HOST, Device, checksum, cuda_kernels, make_pool
from kvferry.memory.copier import Copier
from kvferry.memory.device import EndedEvent
from kvferry.memory.spans import Pieces, Rows, as_pieces


class InterpretedQueue:
    """Stands in for a GPU: Triton's interpreter runs the kernels on host memory."""

    context = nullcontext()
    record = EndedEvent

    def take_table(self, size):
        tensor = torch.full((size,), -1)
        at = tensor.data_ptr()
        return SimpleNamespace(address=at, host_address=at, numbers=tensor.numpy())

    def give_back(self, table):
        return EndedEvent()

    def upload(self, table, size):
        return table.address

    def launch(self, kernel, programs, *args, **constants):
        kernel[programs,](*args, **constants)

    def download(self, table, address, count):
        return table.numbers.view(np.uint32)[(address - table.address) // 4 :][:count]


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def copier(request):
    if request.param != "interpreter":
        return Copier(Device.parse(request.param))
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("the kernels run on the GPU here")
    copier = Copier(HOST)
    copier._kernels = cuda_kernels.CudaKernels(InterpretedQueue())
    return copier


def random_bytes(size, copier):
    return torch.randint(256, (size,), dtype=torch.uint8, device=str(copier.device))


def make_rows(base, *, row_bytes, token_major, pages, num_planes=5, tokens_per_page=20):
    plane_step = row_bytes if token_major else row_bytes * tokens_per_page
    stride = row_bytes * num_planes if token_major else row_bytes
    heads = np.arange(num_planes)
    return Rows(
        planes=base + heads * plane_step,
        runs=np.array(pages) * num_planes * tokens_per_page * row_bytes + [17 * stride, 0, 0],
        token_stride=stride,
        row_bytes=row_bytes,
        num_tokens=np.array([3, 20, 7]),
        first_tokens=np.array([100_017, 100_020, 100_040]),
        plane_keys=checksum.plane_keys(heads // 2, heads % 2, heads),
    )


def byte_indices(rows, base):
    """[plane, token, byte]"""
    tokens = [
        r + np.arange(n) * rows.token_stride
        for r, n in zip(rows.runs, rows.num_tokens, strict=True)
    ]
    starts = rows.planes[:, None] + np.concatenate(tokens) - base
    return starts[:, :, None] + np.arange(rows.row_bytes)


def row_sums(rows, memory):
    """The checksum of each row, straight from its definition."""
    words = memory.cpu().numpy()[byte_indices(rows, memory.data_ptr())].view("<u4").astype(object)
    tokens = rows.first_tokens[0] + np.arange(words.shape[1])
    keys = rows.plane_keys[:, None, None] + tokens[:, None] * checksum.TOKEN_STEP
    keys = (keys + np.arange(words.shape[2]) * checksum.WORD_STEP) % 2**32
    x = (words ^ keys) * checksum.FIRST_FACTOR % 2**32
    x = (x ^ x >> 15) * checksum.SECOND_FACTOR % 2**32
    return (x ^ x >> 16).sum(2)


@pytest.mark.parametrize("align", [1, 16])
@pytest.mark.parametrize("longest", [300, 30_000, 70_000])
def test_pieces_land_exactly_and_touch_nothing_else(copier, align, longest):
    rng = np.random.default_rng(longest)
    slot = longest // 16 * 16 + 64
    src, dst = random_bytes(9 * slot, copier), random_bytes(9 * slot, copier)
    lengths = np.append(rng.integers(1, longest // align, 8), 0) * align
    to, source = (rng.permutation(9) * slot + rng.integers(0, 3, 9) * align for _ in range(2))
    expected = dst.clone()
    for d, s, n in zip(to, source, lengths, strict=True):
        expected[d : d + n] = src[s : s + n]
    copier.copy(dst.data_ptr() + to, src.data_ptr() + source, lengths).synchronize()
    assert torch.equal(dst, expected)


def test_shifts_move_every_address_of_a_list_that_takes_several_launches(copier, monkeypatch):
    monkeypatch.setattr(cuda_kernels, "_FIRST_BATCH", 2)
    src, dst = (random_bytes(4 * 5 * 20 * 64, copier) for _ in range(2))
    shifts, order = (dst.data_ptr(), src.data_ptr()), np.random.default_rng(0).permutation(25)
    lengths = np.full(25, 1024)
    copier.copy_span(Pieces(np.arange(25) * 1024, lengths), Pieces(order * 1024, lengths), shifts)
    copier.synchronize()
    assert torch.equal(dst.view(25, -1), src.view(25, -1)[order])

    rows = make_rows(0, row_bytes=64, token_major=False, pages=[2, 0, 3])
    copier.copy_span(rows, rows, shifts).wait()
    where = byte_indices(rows, 0)
    assert np.array_equal(dst.cpu().numpy()[where], src.cpu().numpy()[where])


@pytest.mark.parametrize("seed", range(20))
def test_parts_name_the_bytes_of_their_pieces_in_order(seed):
    def spelled_out(pieces):
        return [
            a + k for a, n in zip(pieces.addresses, pieces.lengths, strict=True) for k in range(n)
        ]

    rng = np.random.default_rng(seed)
    whole, most = Pieces(rng.integers(0, 999, 12), rng.choice([0, 0, 1, 4, 8, 30], 12)), seed + 1
    parts = [spelled_out(part) for part in whole.parts(most)]
    everything = spelled_out(whole)
    assert parts == [everything[at : at + most] for at in range(0, len(everything), most)]


def test_a_large_unaligned_copy_is_exact(device):
    copier = Copier(device)
    src, dst = random_bytes(24 << 20, copier), random_bytes(24 << 20, copier)
    expected = dst.clone()
    expected[3 : 3 + 20_000_001] = src[77 : 77 + 20_000_001]
    expected[-50:-45] = src[:5]
    to = dst.data_ptr() + np.array([3, len(dst) - 50])
    copier.copy(to, src.data_ptr() + np.array([77, 0]), [20_000_001, 5]).synchronize()
    assert torch.equal(dst, expected)


@pytest.mark.parametrize("row_bytes", [12, 256, 1152])
@pytest.mark.parametrize("token_major", [False, True])
def test_rows_change_layout_and_keep_their_checksum(copier, row_bytes, token_major):
    src, dst = (random_bytes(4 * 5 * 20 * row_bytes, copier) for _ in range(2))
    source = make_rows(src.data_ptr(), row_bytes=row_bytes, token_major=False, pages=[2, 0, 3])
    to = make_rows(dst.data_ptr(), row_bytes=row_bytes, token_major=token_major, pages=[1, 3, 0])
    expected = dst.cpu().numpy().copy()
    expected[byte_indices(to, dst.data_ptr())] = src.cpu().numpy()[
        byte_indices(source, src.data_ptr())
    ]
    sums = row_sums(source, src)

    assert copier.copy_span(to, source).wait()[0] == sums.sum() % 2**32
    assert np.array_equal(dst.cpu().numpy(), expected)
    assert copier.checksum(to) == sums.sum() % 2**32
    by_run = np.add.reduceat(sums, np.cumsum(source.num_tokens) - source.num_tokens, axis=1)
    assert np.array_equal(copier.run_sums(source).wait(), by_run.T % 2**32)


def test_the_checksum_tells_apart_the_same_bytes_in_other_places():
    copier = Copier(HOST)
    memory = random_bytes(4 * 5 * 20 * 64, copier)
    rows = make_rows(memory.data_ptr(), row_bytes=64, token_major=False, pages=[2, 0, 3])
    variants = [
        rows,
        replace(rows, planes=rows.planes[[1, 0, 2, 3, 4]]),
        replace(rows, first_tokens=rows.first_tokens + 1),
        replace(rows, num_tokens=np.array([3, 20, 6])),
    ]
    assert len({copier.checksum(variant) for variant in variants}) == len(variants)


@pytest.mark.parametrize("max_bytes", [64, 200, 1000, 10**6])
def test_parts_and_pieces_cover_their_span_in_step(max_bytes):
    copier = Copier(HOST)
    src, whole, staging = (random_bytes(4 * 5 * 20 * 64, copier) for _ in range(3))
    by_parts, by_pieces = whole.clone(), whole.clone()
    source = make_rows(src.data_ptr(), row_bytes=64, token_major=False, pages=[2, 0, 3])

    def into(memory):
        token_major = max_bytes == 200
        return make_rows(memory.data_ptr(), row_bytes=64, token_major=token_major, pages=[1, 3, 0])

    expected, total = copier.copy_span(into(whole), source).values[0], 0
    for to, part in zip(into(by_parts).parts(max_bytes), source.parts(max_bytes), strict=True):
        assert part.size_bytes <= max_bytes
        copier.copy_span(part.packed(staging.data_ptr()), part)
        total += int(copier.copy_span(to, to.packed(staging.data_ptr())).values[0])
    assert total % 2**32 == expected
    assert torch.equal(by_parts, whole)

    flat_to, flat_source = as_pieces(into(by_pieces), source)
    for to, part in zip(flat_to.parts(max_bytes), flat_source.parts(max_bytes), strict=True):
        assert isinstance(part, Pieces)
        assert part.size_bytes <= max_bytes
        copier.copy_span(to, part)
    assert torch.equal(by_pieces, whole)


def test_a_whole_page_is_one_piece():
    rows = make_rows(0, row_bytes=64, token_major=False, pages=[2, 0, 3])
    pieces, _ = as_pieces(rows, rows)
    assert sorted(pieces.lengths) == [3 * 64] * 5 + [7 * 64] * 5 + [5 * 20 * 64]
    assert as_pieces(rows, rows, min_bytes=1024) is None


@pytest.mark.gpu
def test_a_kernel_reaches_a_pinned_pool_across_its_chunks():
    copier = Copier(Device("cuda"))
    data = random_bytes(3 << 20, copier)
    back = torch.zeros_like(data)
    with make_pool(HOST, 4 << 20, 1 << 20, pinned=True) as pool:
        pool.resize(4)
        copier.copy([pool.base + 4096], [data.data_ptr()], [len(data)])
        copier.copy([back.data_ptr()], [pool.base + 4096], [len(data)]).synchronize()
        assert torch.equal(pool.tensor()[4096 : 4096 + len(data)], data.cpu())
    assert torch.equal(back, data)
