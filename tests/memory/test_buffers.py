"""Declaring unequal buffers and recurrent state, in our pools and in an engine's own tensors."""

import itertools
from contextlib import ExitStack

import msgspec
import numpy as np
import pytest
import torch

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Buffer, KVMemory, LayerGroup, PageLayout, granularity, make_pool
from kvferry.memory.grid import make_grids
from tests.memory.misuse import REFUSALS

K = Buffer(role="k", num_heads=3, head_dim=12, dtype="float8_e4m3fn")
SCALES = Buffer(role="scales", num_heads=1, head_dim=1, dtype="float64")
CONV = Buffer(role="conv", num_heads=1, num_rows=3, head_dim=2, dtype="bfloat16")
RECURRENT = Buffer(role="recurrent", num_heads=2, num_rows=7, head_dim=5, dtype="float32")
ATTENTION = LayerGroup(layers=(1, 2), buffers=[K, SCALES])
STATE = LayerGroup(layers=(0, 2), buffers=[CONV, RECURRENT], state=True)


def pages(num_heads=2, num_rows=4, head_dim=8, num_pages=8):
    return torch.zeros(num_pages, num_heads, num_rows, head_dim)


def first_heads(memory):
    groups = [layout.group for layout in memory.layouts]
    return [(g.layers, {each.role: each.first_head for each in g.all_buffers}) for g in groups]


def test_sizes_count_each_buffer_in_its_own_dtype_and_pad_it_to_16_bytes():
    assert (ATTENTION.token_bytes, ATTENTION.page_bytes(5)) == (2 * (36 + 8), 2 * (192 + 48))
    assert (STATE.token_bytes, STATE.page_bytes(1), STATE.page_bytes(64)) == (0, 608, 608)


def test_the_tensors_of_a_pool_have_their_buffers_shapes_and_share_no_byte(device):
    with ExitStack() as stack:
        chunk, groups = granularity(device), [ATTENTION, STATE]
        pools = [stack.enter_context(make_pool(device, chunk, chunk)) for _ in groups]
        memory, tensors = KVMemory.from_pools(groups, pools, 5), []
        for group, pool in zip(groups, pools, strict=True):
            pool.resize(1)
            for layer, buffer in itertools.product(group.layers, group.buffers):
                tensor = memory.tensor(layer, buffer.role)
                rows = buffer.num_rows if group.state else 5
                assert len(tensor) == chunk // group.page_bytes(5)
                assert tensor.shape[1:] == (buffer.num_heads, rows, buffer.head_dim)
                assert tensor.dtype == getattr(torch, buffer.dtype)
                tensors.append(tensor.view(torch.uint8).fill_(len(tensors)))
        assert [each.unique().tolist() for each in tensors] == [[n] for n in range(8)]


def test_a_tensor_that_the_pools_do_not_hold_is_refused_by_name():
    with make_pool(HOST, 1 << 20, 1 << 20) as pool:
        memory = KVMemory.from_pools([ATTENTION], [pool], 5)
        with pytest.raises(ValueError, match=r"no buffer 'v' here, only \['k', 'scales'\]"):
            memory.tensor(1, "v")
        with pytest.raises(ValueError, match="layer 0 has no buffer"):
            memory.tensor(0, "k")
        shifted = PageLayout.packed(ATTENTION, 5, pool.base + 4096)
        with pytest.raises(ValueError, match="not made from pools"):
            KVMemory(HOST, [shifted], memory.extents).tensor(1, "k")
    with pytest.raises(KVFerryError, match="pool is closed"):
        memory.tensor(1, "k")
    with pytest.raises(ValueError, match="not made from pools"):
        KVMemory.from_tensors([(pages(),)]).tensor(0, "latent")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "either buffers, or num_heads, head_dim and dtype"),
        ({"buffers": [K], "dtype": "float32"}, "give those to each Buffer"),
        ({"buffers": [K], "first_head": 2}, "give those to each Buffer"),
        ({"buffers": [K, K]}, "roles of a group's buffers must differ"),
        ({"buffers": K}, "a list of Buffers"),
        ({"buffers": {"k": K}}, "must be a Buffer"),
        ({"buffers": [CONV]}, "num_rows, which is for state groups"),
        ({"buffers": [CONV], "state": True, "window": 4}, "cannot have a window"),
        ({"buffers": [CONV], "state": "no"}, "True or False"),
    ],
)
def test_a_group_that_contradicts_itself_is_refused_by_name(fields, message):
    with pytest.raises(REFUSALS, match=message):
        LayerGroup(layers=(0,), **fields)


def test_unusual_values_that_are_accepted_can_be_read_by_a_peer():
    buffer = Buffer(role=np.str_("k"), num_heads=1, head_dim=4, dtype=np.str_("int8"))
    for fields in (
        {"buffers": iter([buffer]), "num_heads": None, "dtype": None},
        {"num_heads": 1, "head_dim": 4, "dtype": np.str_("int8")},
    ):
        group = LayerGroup(layers=(0,), **fields)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(group), type=LayerGroup) == group


def test_layers_are_grouped_by_their_buffers_in_any_order_with_attention_before_state():
    sparse = [{"latent": pages(1), "index": pages(1, head_dim=2)} for _ in range(2)]
    sparse[1] = dict(reversed(sparse[1].items()))
    memory = KVMemory.from_tensors(
        [None, sparse[0], (pages(), pages(head_dim=4)), sparse[1]],
        states=[{"conv": pages(num_pages=3)}, None, {"conv": pages(num_pages=3)}, {}],
        first_layer=10,
    )
    found = [(each.group.layers, each.group.state, each.num_pages) for each in memory.layouts]
    assert found == [((11, 13), False, 8), ((12,), False, 8), ((10, 12), True, 3)]
    addresses = [layer[role].data_ptr() for layer in sparse for role in ("latent", "index")]
    assert list(memory.layouts[0].bases) == addresses


def test_a_single_scale_a_token_may_have_any_stride():
    scales = torch.zeros(8, 1, 2, 4).permute(0, 2, 3, 1)
    [layout] = KVMemory.from_tensors([{"k": pages(), "scales": scales}]).layouts
    assert layout.buffer_strides == ((256, 128, 32), (32, 16, 4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": [{"k": pages(), "scales": pages(num_rows=1)}]}, "differ in tokens per page"),
        ({"layers": [{"k": pages(), "scales": pages(num_pages=4)}]}, "number of pages"),
        ({"layers": [{"k": pages(), "index": None}]}, "layer 0's index must be a torch.Tensor"),
        ({"layers": [{"k scales": pages()}]}, "a role must be a name"),
        ({"layers": [(pages(), pages(), pages())]}, "has 3 tensors: give a dict"),
        ({"layers": [None], "states": [None]}, "at least one layer of tensors"),
        ({"states": [(pages(), pages())]}, "a dict of tensors by role"),
        ({"states": [{"conv": torch.zeros(8, 6, 4)}]}, r"conv: expected \[page, head, row, dim\]"),
        ({"states": [None, {"conv": pages()}]}, "states has 2 entries for 1 layers"),
        ({"states": [{"k": pages()}]}, "'k' in both layers and states"),
        ({"first_head": {"k": 2}}, "no entry for 'v'"),
        ({"first_head": {"k": 2, "v": -2}}, "first_head must be at least 0"),
        ({"first_head": [2, 2]}, "first_head has 2 entries for 1 layers"),
    ],
)
def test_tensors_that_do_not_fit_together_are_refused_by_name(arguments, message):
    with pytest.raises(REFUSALS, match=message):
        KVMemory.from_tensors(**{"layers": [(pages(), pages())]} | arguments)


def test_one_first_head_is_refused_for_buffers_that_differ_in_their_heads():
    """The second of two ranks has K's heads 2 and 3, but the state's heads 4 to 7."""
    arguments = {"layers": [(pages(), pages())], "states": [{"recurrent": pages(4)}]}
    with pytest.raises(ValueError, match="give a dict by role"):
        KVMemory.from_tensors(**arguments, first_head=2)
    memory = KVMemory.from_tensors(**arguments, first_head={"k": 2, "v": 2, "recurrent": 4})
    assert first_heads(memory) == [((0,), {"k": 2, "v": 2}), ((0,), {"recurrent": 4})]


def test_layers_that_differ_in_their_heads_each_take_a_first_head():
    layers = [(pages(heads), pages(heads)) for heads in (4, 1, 4)]
    with pytest.warns(RuntimeWarning, match="a list by layer"):
        KVMemory.from_tensors(layers, first_head=4)
    with pytest.raises(ValueError, match="a list by layer"):
        KVMemory.from_tensors(layers, first_head={"k": 4, "v": 4})
    memory = KVMemory.from_tensors(layers, first_head=[4, 1, {"k": 4, "v": 4}])
    assert first_heads(memory) == [((0, 2), {"k": 4, "v": 4}), ((1,), {"k": 1, "v": 1})]


def named(*roles, layers=(3,), **fields):
    fields = {"num_heads": 1, "head_dim": 4, "dtype": "float16"} | fields
    return LayerGroup(layers=layers, buffers=[Buffer(role=role, **fields) for role in roles])


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([named("scales", head_dim=1)], "multiples of 4, but layer 3's scales has rows of 2 bytes"),
        ([named("wide", head_dim=1 << 19)], "at most 524288, not 1048576 as in layer 3's wide"),
        ([named("k"), named("k", layers=(2, 3))], "layer 3's k must be in exactly one"),
        ([named("plumless"), named("buckeroo", layers=(4,))], "have the same hash"),
    ],
)
def test_a_buffer_that_cannot_be_handed_off_is_named(groups, message):
    with pytest.raises(ValueError, match=message):
        make_grids([PageLayout.packed(group, 4, 4096) for group in groups])
