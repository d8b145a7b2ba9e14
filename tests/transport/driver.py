"""A stand-in for the CUDA driver, with four GPUs whose memory is the host's.

It keeps the rules that one card cannot show: a thread has no context until it is given one, the
runtime then falls back on GPU 0, and a kernel reaches only memory that its GPU has access to.
`install` changes the process for good, so call it only in one that a test has started.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import struct
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver as real

from kvferry.memory import cuda, cuda_kernels, cuda_queue, host

NUM_GPUS = 4
GRANULARITY = 2 << 20
_MAP_FIXED = 0x10
_POSIX_FD = real.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class Status(int):
    def __new__(cls, name):
        status = super().__new__(cls, name != "SUCCESS")
        status.name = f"CUDA_ERROR_{name}"
        return status


class RefusalError(Exception):
    """Makes a driver call fail, with the argument as its status."""


@dataclass(eq=False)
class Physical:
    fd: int
    gpu: int
    is_exportable: bool = True


@dataclass(eq=False)
class Range:
    size: int
    memory: Physical | None
    """None for pinned host memory."""
    is_vmm: bool = False
    access: set = field(default_factory=set)


def call(function=None, *, needs_context=True):
    """Make a method return a status and then its results, as the real bindings do."""
    if function is None:
        return functools.partial(call, needs_context=needs_context)

    @functools.wraps(function)
    def checked(self, *args):
        try:
            if function.__name__ in self.failing:
                raise RefusalError(self.failing[function.__name__])
            if needs_context and not self.stack:
                raise RefusalError("INVALID_CONTEXT")
            result = function(self, *args)
        except RefusalError as refusal:
            return Status(*refusal.args), *[None] * (function.__name__ not in _NO_RESULT)
        values = () if result is None else result if type(result) is tuple else (result,)
        return Status("SUCCESS"), *values

    return checked


anywhere = call(needs_context=False)
_NO_RESULT = {"cuEventQuery", "cuCtxEnablePeerAccess"}


class Driver:
    def __init__(self):
        self.contexts = set()
        """The GPUs on which this process has opened a context."""
        self.failing = {}
        self.peer_access = set()
        self.ranges = {}
        self.faults = []
        self.launches = 0
        self.is_running = threading.Event()
        """No CUDA event ends while this flag is clear."""
        self.is_running.set()
        self.synchronizing = threading.Event()
        self._thread = threading.local()

    def __getattr__(self, name):
        assert not name.startswith("cu"), f"the stand-in lacks {name}"
        return getattr(real, name)

    @property
    def stack(self):
        return vars(self._thread).setdefault("stack", [])

    def use_runtime(self):
        """What any call of torch's does on a thread that never chose a device."""
        self.contexts.add(self.stack[-1] if self.stack else 0)

    def find(self, address):
        for base, found in self.ranges.copy().items():
            if base <= address < base + found.size:
                return base, found
        raise RefusalError("NOT_FOUND")

    def copy(self, dst, src, length):
        """One piece of a kernel on the current GPU."""
        gpu = self.stack[-1]
        for address, end in ((dst, dst + length), (src, src + length)):
            while address < end:
                base, found = self.find(address) if self._has(address) else (address, None)
                if found is None or not self._reaches(gpu, found):
                    self.faults.append(f"cuda:{gpu} cannot reach {address:#x}")
                    return
                address = base + found.size
        ctypes.memmove(dst, src, length)

    def _has(self, address):
        return any(base <= address < base + each.size for base, each in self.ranges.copy().items())

    def _reaches(self, gpu, found):
        if found.memory is None or gpu in found.access:
            return True
        return not found.is_vmm and (gpu, found.memory.gpu) in self.peer_access

    def _create(self, size, gpu, is_exportable=True):
        fd = host.memory_file(f"gpu{gpu}")
        os.ftruncate(fd, size)
        return Physical(fd, gpu, is_exportable)

    def _map_allocation(self, memory):
        size = os.fstat(memory.fd).st_size
        address = host.map_file(memory.fd, size)
        self.ranges[address] = Range(size, memory, access={self.stack[-1]})
        return address

    @anywhere
    def cuDeviceGetCount(self):
        return NUM_GPUS

    @anywhere
    def cuDeviceGet(self, index):
        if not 0 <= index < NUM_GPUS:
            raise RefusalError("INVALID_DEVICE")
        return index

    @anywhere
    def cuDeviceGetAttribute(self, attribute, gpu):
        return 1

    @anywhere
    def cuDeviceCanAccessPeer(self, gpu, peer):
        return int(NUM_GPUS - 1 not in (gpu, peer))  # the last GPU stands apart

    @anywhere
    def cuDevicePrimaryCtxRetain(self, gpu):
        self.contexts.add(gpu)
        return gpu

    @anywhere
    def cuDevicePrimaryCtxGetState(self, gpu):
        return 0, int(gpu in self.contexts)

    @anywhere
    def cuCtxPushCurrent(self, gpu):
        self.stack.append(gpu)

    @call
    def cuCtxPopCurrent(self):
        return self.stack.pop()

    @call
    def cuCtxGetCurrent(self):
        return self.stack[-1]

    @call
    def cuCtxSynchronize(self):
        pass

    @call
    def cuCtxEnablePeerAccess(self, peer, flags):
        if (self.stack[-1], peer) in self.peer_access:
            raise RefusalError("PEER_ACCESS_ALREADY_ENABLED")
        self.peer_access.add((self.stack[-1], peer))

    @call
    def cuMemAlloc(self, size):
        return self._map_allocation(self._create(size, self.stack[-1]))

    @call
    def cuMemFree(self, address):
        host.unmap(address, self.ranges.pop(address).size)

    @call
    def cuIpcCloseMemHandle(self, address):
        host.unmap(address, self.ranges.pop(address).size)

    @call
    def cuIpcGetMemHandle(self, address):
        memory, handle = self.ranges[address].memory, real.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), struct.pack("3i", os.getpid(), memory.fd, memory.gpu), 12)
        return handle

    @call
    def cuIpcOpenMemHandle(self, handle, flags):
        pid, fd, gpu = struct.unpack("3i", ctypes.string_at(handle.getPtr(), 12))
        if pid == os.getpid():
            raise RefusalError("INVALID_CONTEXT")
        return self._map_allocation(Physical(os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR), gpu))

    @anywhere
    def cuMemGetAllocationGranularity(self, properties, flags):
        return GRANULARITY

    @anywhere
    def cuMemAddressReserve(self, size, *_):
        return host._mmap(0, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)

    @anywhere
    def cuMemAddressFree(self, address, size):
        assert not self._has(address), "a chunk is still mapped"
        host.unmap(address, size)

    @anywhere
    def cuMemCreate(self, size, properties, flags):
        is_exportable = properties.requestedHandleTypes == _POSIX_FD
        return self._create(size, properties.location.id, is_exportable)

    @anywhere
    def cuMemRelease(self, memory):
        pass

    @anywhere
    def cuMemMap(self, address, size, offset, memory, flags):
        if size != os.fstat(memory.fd).st_size:
            raise RefusalError("NOT_SUPPORTED")
        host._mmap(address, size, mmap.MAP_SHARED | _MAP_FIXED, memory.fd)
        self.ranges[address] = Range(size, memory, is_vmm=True)

    @anywhere
    def cuMemSetAccess(self, address, size, descriptions, count):
        gpu, found = descriptions[0].location.id, self.ranges[address]
        if gpu != found.memory.gpu and not self.cuDeviceCanAccessPeer(gpu, found.memory.gpu)[1]:
            raise RefusalError("INVALID_DEVICE")
        found.access.add(gpu)

    @anywhere
    def cuMemUnmap(self, address, size):
        assert self.ranges.pop(address).size == size
        host._mmap(address, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1)

    @anywhere
    def cuMemExportToShareableHandle(self, memory, kind, flags):
        if not memory.is_exportable:
            raise RefusalError("INVALID_VALUE")
        return os.dup(memory.fd)

    @anywhere
    def cuMemImportFromShareableHandle(self, fd, kind):
        return Physical(os.dup(fd), int(os.readlink(f"/proc/self/fd/{fd}").split("gpu")[1][0]))

    @anywhere
    def cuMemRetainAllocationHandle(self, address):
        if not (found := self.find(address)[1]).is_vmm:
            raise RefusalError("INVALID_VALUE")
        return found.memory

    @call
    def cuMemGetAddressRange(self, address):
        base, found = self.find(address)
        return base, found.size

    @anywhere
    def cuPointerGetAttribute(self, attribute, address):
        assert attribute == real.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return self.find(address)[1].memory.gpu

    @call
    def cuMemHostRegister(self, address, size, flags):
        self.ranges[address] = Range(size, None)

    @call
    def cuMemHostUnregister(self, address):
        del self.ranges[address]

    @call
    def cuMemHostGetDevicePointer(self, address, flags):
        self.find(address)
        return address

    @call
    def cuMemcpyHtoDAsync(self, dst, src, size, stream):
        ctypes.memmove(dst, src, size)

    @call
    def cuEventCreate(self, flags):
        return object()

    @call
    def cuEventRecord(self, event, stream):
        pass

    @call
    def cuEventQuery(self, event):
        if not self.is_running.is_set():
            raise RefusalError("NOT_READY")

    @call
    def cuEventSynchronize(self, event):
        self.synchronizing.set()
        self.is_running.wait()


class _CopyPieces:
    """The kernel, as Triton presents it before and after it is compiled."""

    fn = "copy_pieces"

    def __init__(self, driver):
        self._driver = driver

    def __getitem__(self, grid):
        def launch(table, per_piece, *_, **__):
            self._driver.use_runtime()
            self._driver.launches += 1
            entries = host.host_array(table, 24 * grid[0] // per_piece).view(np.int64)
            for piece in entries.reshape(-1, 3).tolist():
                self._driver.copy(*piece)
            return self

        return launch


def _torch_on(driver):
    """Stands in for the few parts of torch that a `Queue` uses."""
    kept = []

    def using_runtime(result):
        def function(*args, **kwargs):
            driver.use_runtime()
            return result(*args, **kwargs)

        return function

    def empty(size, dtype, device, pin_memory=False):
        kept.append(tensor := torch.empty(size, dtype=dtype))  # so its address is not used again
        if pin_memory:
            driver.ranges[tensor.data_ptr()] = Range(tensor.nbytes, None)
        return tensor

    stream = using_runtime(lambda *_, **__: SimpleNamespace(cuda_stream=1))
    switch = using_runtime(lambda _: contextlib.nullcontext())
    runtime = SimpleNamespace(Stream=stream, current_stream=stream, stream=switch)
    return SimpleNamespace(
        empty=using_runtime(empty), int32=torch.int32, int64=torch.int64, cuda=runtime
    )


def install():
    driver = Driver()
    cuda.api, cuda.may_have_gpu = lambda: driver, lambda: True
    cuda_queue.torch = _torch_on(driver)
    cuda_kernels.triton_kernels = SimpleNamespace(copy_pieces=_CopyPieces(driver))
    return driver
