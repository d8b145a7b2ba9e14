"""Has vLLM on the CPU allocate its KV cache in memory that another process can map."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvferry.memory import HOST, make_pool

_CHUNK_BYTES = 2 << 20


class MappableCache(TorchFunctionMode):
    """A context in which the `torch.zeros` call that allocates vLLM's cache gets a kvferry pool.

    The call is recognised by its dtype and size. A peer on this host can map a pool, and then copy
    and checksum in one pass. It would have to read torch's own memory through system calls, which
    are slower, and which Ubuntu forbids by default.
    """

    def __init__(self, size_bytes: int) -> None:
        super().__init__()
        self._size_bytes = size_bytes

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_bytes = func is torch.zeros and kwargs.get("dtype") is torch.int8
        if not (is_bytes and tuple(args) == (self._size_bytes,)):
            return func(*args, **kwargs)
        pool = make_pool(HOST, self._size_bytes, _CHUNK_BYTES)  # like the cache, it is never freed
        pool.resize(pool.reserved_bytes // _CHUNK_BYTES)
        return pool.tensor()[: self._size_bytes].view(torch.int8)
