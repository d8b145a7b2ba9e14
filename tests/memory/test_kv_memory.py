import gc
import weakref

import pytest
import torch

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, KVMemory, LayerGroup, make_pool

SHAPE = (2, 8, 2, 4, 16)  # [K|V, page, head, token, dim]
GROUP = LayerGroup(layers=(0,), num_heads=2, head_dim=16, dtype="float32")
MOVES = {
    "resize_": lambda tensor: tensor.resize_(4, *SHAPE),
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "set_": lambda tensor: tensor.set_(tensor.clone()),
    "data": lambda tensor: setattr(tensor, "data", tensor.clone()),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "freed and made smaller": lambda tensor: tensor.untyped_storage().resize_(0).resize_(4032),
}


def test_tensors_have_a_number_of_pages_and_pools_have_none():
    memory = KVMemory.from_tensors([torch.zeros(SHAPE), torch.zeros(2, 5, 2, 4, 16)])
    assert [layout.num_pages for layout in memory.layouts] == [8, 5]
    with make_pool(HOST, 1 << 20, 1 << 20) as pool:
        assert KVMemory.from_pools([GROUP], [pool], 4).layouts[0].num_pages is None


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("given", ["itself", "as views"])
def test_a_tensor_that_has_moved_is_noticed(move, given):
    tensor = torch.zeros(SHAPE[1:] if given == "itself" else SHAPE)
    layer = (torch.zeros_like(tensor), tensor) if given == "itself" else tensor
    memory = KVMemory.from_tensors([torch.zeros(SHAPE), layer])
    tensor.fill_(1)
    memory.check()
    MOVES[move](tensor)
    with pytest.raises(KVFerryError, match="from_tensors has"):
        memory.check()


def test_the_old_storage_outlives_a_tensor_that_was_given_another():
    latent = torch.zeros(SHAPE[1:])
    storage = weakref.ref(latent.untyped_storage())
    memory = KVMemory.from_tensors([(latent,)])
    latent.set_(latent.clone())
    gc.collect()
    assert storage().data_ptr() == memory.layouts[0].bases[0]


def test_a_closed_pool_is_noticed_also_through_its_tensor():
    with make_pool(HOST, 1 << 20, 1 << 20) as pool:
        pool.resize(1)
        layer = pool.tensor().view(-1, *SHAPE)[0]
        memories = [KVMemory.from_pools([GROUP], [pool], 4), KVMemory.from_tensors([layer])]
        assert memories[0].owners == (pool,)
        for memory in memories:
            memory.check()
    for memory in memories:
        with pytest.raises(KVFerryError, match="pool is closed"):
            memory.check()
