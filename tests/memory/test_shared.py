import functools
import os
from unittest.mock import Mock

import pytest
import torch

from kvferry.memory import HOST, Device, cuda, shared
from kvferry.memory.shared import allocate_like
from kvferry.memory.views import byte_tensor


def test_tensors_are_aligned_unless_they_must_lie_end_to_end(device):
    first, last = torch.rand(3, 5).half(), torch.rand(1, 5).half()
    tensors = {"last": last, "flag": torch.tensor(True), "first": first, "alias": first}
    tensors |= {"empty": torch.rand(0), "also empty": torch.rand(0), "wide": torch.arange(3)}
    memory = allocate_like(tensors, device, [[first, last]])
    for name, target in memory.map(writable=True).items():
        target.copy_(tensors[name])
    found = memory.map()
    os.close(memory.fd)

    for name, tensor in tensors.items():
        torch.testing.assert_close(found[name].cpu(), tensor, atol=0, rtol=0)
    assert found["alias"] is found["first"]
    assert found["empty"] is not found["also empty"]
    assert found["last"].data_ptr() == found["first"].data_ptr() + first.nbytes
    assert all(found[name].data_ptr() % 512 == 0 for name in ("first", "flag", "wide"))


def test_a_reader_gets_no_write_access_on_a_gpu_and_opens_no_other_gpu(monkeypatch):
    driver = pytest.importorskip("tests.transport.driver").Driver()
    driver.cuMemSetAccess = Mock(wraps=driver.cuMemSetAccess)
    monkeypatch.setattr(cuda, "api", lambda: driver)
    for name in ("context", "_chunk_properties"):  # so that no later test finds the stand-in's
        monkeypatch.setattr(cuda, name, functools.cache(getattr(cuda, name).__wrapped__))
    monkeypatch.setattr(shared, "byte_tensor", lambda _, *where: byte_tensor(HOST, *where))

    memory = allocate_like({"weight": torch.empty(4)}, Device("cuda", 1))
    memory.map(writable=True)["weight"].fill_(7)
    assert memory.map()["weight"].tolist() == [7] * 4
    os.close(memory.fd)
    granted = [int(call.args[2][0].flags) for call in driver.cuMemSetAccess.call_args_list]
    flags = driver.CUmemAccess_flags
    assert granted == [
        flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        flags.CU_MEM_ACCESS_FLAGS_PROT_READ,
    ]
    assert driver.contexts == {1}
