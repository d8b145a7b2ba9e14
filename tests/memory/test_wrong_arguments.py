"""Every constructor and method of kvferry.memory, with wrong or merely unusual arguments."""

import copy
import pickle

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.errors import KVFerryError
from kvferry.memory import (
    HOST,
    Buffer,
    Device,
    KVMemory,
    LayerGroup,
    PageLayout,
    granularity,
    make_pool,
    record_event,
)
from tests.memory.misuse import ODD_VALUES, REFUSALS

SHAPE = (8, 2, 4, 16)  # [page, head, token, dim]
FIELDS = {"layers": (0,), "num_heads": 2, "head_dim": 16, "dtype": "float32"}
GROUP = LayerGroup(**FIELDS)
LAYOUT = PageLayout.packed(GROUP, 4, 4096)
CHUNK = granularity(HOST)
BUFFER = Buffer(role="conv", num_heads=2, head_dim=16, dtype="float32", num_rows=3)
STATE = LayerGroup(layers=(0,), buffers=[BUFFER], state=True)


def layers(count=2):
    return [(torch.zeros(SHAPE), torch.zeros(SHAPE)) for _ in range(count)]


def use_pool(device, reserved_bytes, chunk_size, num_chunks):
    with make_pool(device, reserved_bytes, chunk_size) as pool:
        pool.resize(num_chunks)
        return pool.size_bytes


def describe_pool(groups, pools, tokens_per_page):
    with make_pool(HOST, CHUNK, CHUNK) as pool:
        pools = [pool] if pools is Ellipsis else pools
        return KVMemory.from_pools(groups, pools, tokens_per_page).layouts


def view_pool(layer, role):
    with make_pool(HOST, CHUNK, CHUNK) as pool:
        return list(KVMemory.from_pools([STATE], [pool], 4).tensor(layer, role).shape)


def as_a_peer_reads(group):
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(group), type=LayerGroup) == group
    return group


CALLS = [
    (Device, {"kind": "cuda", "index": 1}),
    (Device.parse, {"name": "cpu"}),
    (granularity, {"device": HOST}),
    (lambda device: record_event(device).query(), {"device": HOST}),
    (LayerGroup, msgspec.structs.asdict(GROUP)),
    (lambda num_tokens: list(map(repr, GROUP.visible(num_tokens))), {"num_tokens": 4}),
    (PageLayout, msgspec.structs.asdict(LAYOUT)),
    (PageLayout.packed, {"group": GROUP, "tokens_per_page": 4, "base": 0}),
    (
        lambda **fields: KVMemory(**fields).check(),
        msgspec.structs.asdict(KVMemory(HOST, [LAYOUT], [(4096, 4096)])),
    ),
    (describe_pool, {"groups": [GROUP], "pools": ..., "tokens_per_page": 4}),
    (
        lambda **arguments: KVMemory.from_tensors(**arguments).layouts,
        {"layers": layers(), "windows": [4, None], "opaque": None}
        | {"first_layer": 0, "first_head": 0, "sink_tokens": 0},
    ),
    (Buffer, msgspec.structs.asdict(BUFFER)),
    (lambda **fields: as_a_peer_reads(LayerGroup(**fields)), msgspec.structs.asdict(STATE)),
    (view_pool, {"layer": 0, "role": "conv"}),
    (
        lambda **arguments: KVMemory.from_tensors(**arguments).layouts,
        {"layers": [None, *layers(1)], "states": [{"conv": torch.zeros(SHAPE)}, None]}
        | {"first_head": {"k": 2, "v": 2, "conv": 0}},
    ),
    (use_pool, {"device": HOST, "reserved_bytes": 8 * CHUNK, "chunk_size": CHUNK, "num_chunks": 1}),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("call", "arguments"), CALLS, ids=[",".join(each[1]) for each in CALLS])
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_a_call_is_refused_or_gives_plain_values(call, arguments, data):
    odd = data.draw(st.dictionaries(st.sampled_from(list(arguments)), ODD_VALUES, max_size=2))
    try:
        result = call(**arguments | odd)
    except REFUSALS:
        assert odd
    else:
        # This fails on NumPy's and torch's numbers, which would overflow or not reach a peer.
        assert msgspec.json.encode(result)


def test_lists_and_numpy_integers_describe_the_same_memory():
    group = LayerGroup(**FIELDS | {"layers": [np.int8(0)], "head_dim": np.uint8(16)})
    assert {group} == {GROUP}
    assert PageLayout.packed(group, np.uint8(4), np.int32(4096)) == LAYOUT
    assert LayerGroup(**FIELDS, window=8).visible(np.uint32(3)) == [range(3)]
    memory = KVMemory.from_tensors(torch.zeros(2, 2, *SHAPE), windows=np.array([4, 4]))
    assert [(each.group.layers, each.group.window) for each in memory.layouts] == [((0, 1), 4)]


def test_a_device_name_in_the_place_of_a_kind_is_not_taken_for_the_host():
    with pytest.raises(ValueError, match=r"Device\.parse"):
        Device("cuda:1")


def freed():
    tensor = torch.zeros(SHAPE)
    tensor.untyped_storage().resize_(64)
    return tensor


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.zeros(SHAPE)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.zeros(SHAPE, device="meta"), "no memory of its own"),
        (fake, "no memory of its own"),
        (freed, "no memory of its own"),
        (lambda: torch.zeros(SHAPE).to_sparse(), "sparse"),
        (lambda: torch.zeros(SHAPE, dtype=torch.complex64), "unknown dtype"),
        (lambda: torch.zeros(SHAPE).transpose(2, 3), "dim contiguous"),
        (lambda: np.zeros(SHAPE), "must be a torch.Tensor"),
    ],
)
def test_a_tensor_that_cannot_hold_pages_is_refused_by_name(make, message):
    with pytest.raises(REFUSALS, match=message):
        KVMemory.from_tensors([(make(),)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"windows": [4]}, "1 entries for 2 layers"),
        ({"windows": [4, 4, None, 4], "first_layer": 2}, "4 entries for 2 layers"),
        ({"windows": 4}, "an entry for each layer"),
        ({"first_layer": -1}, "first_layer must be at least 0"),
        ({"layers": [()]}, "has 0 tensors"),
    ],
)
def test_arguments_that_do_not_fit_the_tensors_are_refused_by_name(arguments, message):
    with pytest.raises(REFUSALS, match=message):
        KVMemory.from_tensors(**{"layers": layers()} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": layers(), "windows": [4, 4, None]}, "the last are ignored"),
        ({"layers": [(torch.zeros(SHAPE, requires_grad=True),)]}, "requires grad"),
        ({"layers": layers(1) * 2}, "given twice"),
        ({"layers": [(torch.zeros(8, 1, 4, 16).expand(SHAPE),)]}, "overlaps itself"),
    ],
)
def test_what_works_but_is_unwise_warns_at_the_callers_line(arguments, message):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        KVMemory.from_tensors(**arguments).check()
    assert caught[0].filename == __file__


def test_a_copy_of_a_description_never_points_at_memory_that_it_does_not_own():
    memory = KVMemory.from_tensors(layers())
    for copied in (copy.copy(memory), copy.deepcopy(memory)):
        assert copied.owners is memory.owners
    with pytest.raises(KVFerryError, match="unpickled"):
        pickle.loads(pickle.dumps(memory)).check()
