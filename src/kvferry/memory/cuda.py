"""Checked calls into the CUDA driver, and the mapping of physical chunks at virtual addresses."""

import ctypes
import functools
import os
import uuid
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kvferry.errors import KVFerryError
from kvferry.memory.device import Device, OutOfMemoryError

_IPC_HANDLE_BYTES = 64
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


class CudaError(KVFerryError):
    """The driver refused a call, or there is no driver."""


def may_have_gpu() -> bool:
    """Whether an NVIDIA driver's device file exists. This check does not initialise CUDA."""
    return any(map(os.path.exists, _GPU_DRIVERS))


@functools.cache
def api() -> Any:
    """The initialised `cuda.bindings.driver` module."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except Exception as error:  # a missing libcuda has no exception type of its own
        raise CudaError(
            "no CUDA GPU is available: it takes an NVIDIA driver and a CUDA build of torch"
        ) from error
    if status != 0:
        raise CudaError(f"no CUDA GPU is available: cuInit returned {status.name}")
    return driver


def call(function: str, *args: object) -> Any:
    """Call a driver function by name, raise if it fails, and return its other results."""
    status, *values = getattr(api(), function)(*args)
    if status != 0:
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise OutOfMemoryError(f"{function} found no free memory")
        raise CudaError(f"{function} failed with {status.name}")
    return values[0] if len(values) == 1 else values


def check(result: tuple[Any], harmless: str = "") -> None:
    """Raise if a driver call failed, unless its status is named `harmless`.

    Hot paths call the driver directly and check the result here, which is faster than `call`.
    """
    if result[0] and result[0].name != harmless:
        raise CudaError(f"the CUDA driver reports {result[0].name}")


class _Context:
    """A class, because the overhead of `contextlib.contextmanager` would delay every launch."""

    def __init__(self, index: int) -> None:
        self._primary = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index))
        self._api = api()

    def __enter__(self) -> None:
        check(self._api.cuCtxPushCurrent(self._primary))

    def __exit__(self, *_: object) -> None:
        self._api.cuCtxPopCurrent()


@functools.cache
def context(index: int) -> AbstractContextManager[None]:
    """A context manager that makes a GPU's primary context, which torch also uses, current."""
    return _Context(index)


def context_for(device: Device) -> AbstractContextManager[None]:
    """Like `context`, but it takes a `Device`, and does nothing for the host."""
    return context(device.index) if device.is_cuda else nullcontext()


def bind_thread(device: Device) -> None:
    """Make a GPU this thread's device for good. Otherwise CUDA would open a context on GPU 0."""
    if device.is_cuda:
        context(device.index).__enter__()


def device_in_use(preferred: int) -> Device | None:
    """A GPU on which this process already has a context, trying `preferred` first, or None.

    The query itself opens no context.
    """
    try:
        indices = sorted(range(call("cuDeviceGetCount")), key=lambda index: index != preferred)
        for index in indices:
            _, is_active = call("cuDevicePrimaryCtxGetState", call("cuDeviceGet", index))
            if is_active:
                return Device("cuda", index)
    except CudaError:  # there is no driver
        pass
    return None


def has_ended(event: Any, index: int) -> bool:
    """Whether a CUDA event on GPU `index` has ended. The thread needs no current context."""
    (status,) = api().cuEventQuery(event)
    if status and status.name == "CUDA_ERROR_INVALID_CONTEXT":
        with context(index):
            (status,) = api().cuEventQuery(event)
    if status and status.name != "CUDA_ERROR_NOT_READY":
        raise CudaError(f"cuEventQuery failed with {status.name}")
    return not status


def enable_peer_access(index: int, peer_index: int) -> None:
    """Let kernels on one GPU reach this process's `cudaMalloc` memory on another."""
    device, peer = call("cuDeviceGet", index), call("cuDeviceGet", peer_index)
    if not call("cuDeviceCanAccessPeer", device, peer):
        raise CudaError(f"cuda:{index} has no peer access to cuda:{peer_index}")
    with context(peer_index):
        peer_context = call("cuCtxGetCurrent")
    with context(index):
        (status,) = api().cuCtxEnablePeerAccess(peer_context, 0)
    if status and status.name != "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED":
        raise CudaError(f"cuCtxEnablePeerAccess failed with {status.name}")


def device_uuid(index: int) -> str:
    """A card's identity, which unlike its index is the same in every process."""
    return (
        f"GPU-{uuid.UUID(bytes=bytes(call('cuDeviceGetUuid', call('cuDeviceGet', index)).bytes))}"
    )


def _posix_fd() -> Any:
    return api().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


@functools.cache
def _chunk_properties(index: int) -> Any:
    driver = api()
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    properties.requestedHandleTypes = _posix_fd()
    # A network card can register only those chunks that were created for it.
    rdma = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    properties.allocFlags.gpuDirectRDMACapable = call(
        "cuDeviceGetAttribute", rdma, call("cuDeviceGet", index)
    )
    return properties


def granularity(index: int) -> int:
    minimum = api().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(call("cuMemGetAllocationGranularity", _chunk_properties(index), minimum))


def reserve(size_bytes: int) -> int:
    """Reserve virtual addresses, with the default alignment.

    We cannot align to the chunk size, because the driver accepts only powers of two.
    """
    return int(call("cuMemAddressReserve", size_bytes, 0, 0, 0))


def create_chunk(index: int, size_bytes: int) -> Any:
    return call("cuMemCreate", size_bytes, _chunk_properties(index), 0)


def export_chunk(handle: Any) -> int:
    return int(call("cuMemExportToShareableHandle", handle, _posix_fd(), 0))


def export_chunk_at(address: int) -> int:
    """Export a chunk that other code has mapped. The chunk must have been created exportable."""
    handle = call("cuMemRetainAllocationHandle", address)
    try:
        return export_chunk(handle)
    finally:
        call("cuMemRelease", handle)


def import_chunk(fd: int) -> Any:
    return call("cuMemImportFromShareableHandle", fd, _posix_fd())


def map_chunk(
    handle: Any, address: int, size_bytes: int, index: int, *, writable: bool = True
) -> None:
    """Map a chunk for the kernels of device `index`. On failure nothing stays mapped."""
    driver = api()
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = index
    if writable:
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    else:
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    call("cuMemMap", address, size_bytes, 0, handle, 0)
    try:
        call("cuMemSetAccess", address, size_bytes, [access], 1)
    except KVFerryError:
        call("cuMemUnmap", address, size_bytes)
        raise


def allocation_at(address: int) -> tuple[int, int]:
    """Base and size of the allocation, or for VMM memory the single chunk, at an address."""
    base, size_bytes = call("cuMemGetAddressRange", address)
    return int(base), int(size_bytes)


def device_at(address: int, index: int) -> Device:
    """The GPU that an address belongs to. The query runs in the context of GPU `index`."""
    ordinal = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with context(index):
        return Device("cuda", int(call("cuPointerGetAttribute", ordinal, address)))


def is_vmm(address: int) -> bool:
    status, handle = api().cuMemRetainAllocationHandle(address)
    if status == 0:
        call("cuMemRelease", handle)
    return bool(status == 0)


def make_ipc_handle(base: int) -> bytes:
    """A CUDA IPC handle, with which another process can map a `cudaMalloc` allocation."""
    handle = call("cuIpcGetMemHandle", base)
    return ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)


def open_ipc_handle(data: bytes) -> int:
    handle = api().CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), data.ljust(_IPC_HANDLE_BYTES, b"\0"), _IPC_HANDLE_BYTES)
    flag = api().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    return int(call("cuIpcOpenMemHandle", handle, int(flag)))


def pin(address: int, size_bytes: int) -> None:
    """Register a host range as pinned memory, which every GPU can access at its host address."""
    flags = api().CU_MEMHOSTREGISTER_PORTABLE | api().CU_MEMHOSTREGISTER_DEVICEMAP
    call("cuMemHostRegister", address, size_bytes, flags)


def is_pinned(start: int, end: int) -> bool:
    """Whether the first and last byte of a host range are pinned memory, mapped as by `pin`."""
    for address in (start, end - 1):
        status, pointer = api().cuMemHostGetDevicePointer(address, 0)
        if status != 0 or int(pointer) != address:
            return False
    return True
