"""vLLM's cache tensors as a `KVMemory`.

Every attention backend sees a layer as `[block, head, token, content]`, where the content is K
then V, or an MLA latent. The six layouts, from LBHNC to BHLNC, differ only in their strides.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, KVMemory, make_pool

_CHUNK_BYTES = 2 << 20


def describe_blocks(
    layers: Mapping[str, torch.Tensor],
    *,
    total_heads: int,
    tp_rank: int = 0,
    tp_size: int = 1,
    packing: str | None = None,
) -> KVMemory:
    """`packing` names an order within each block that only vLLM's kernels know."""
    names = sorted(layers, key=_layer_number)
    first_layer, num_heads = _layer_number(names[0]), layers[names[0]].shape[1]
    for number, name in enumerate(names, first_layer):
        if _layer_number(name) != number:
            raise KVFerryError(f"KVFerryConnector needs one KV cache in each layer: see {name}")
    if num_heads != max(1, total_heads // tp_size):
        raise KVFerryError(
            f"KVFerryConnector cannot place {num_heads} KV heads a rank "
            f"among the model's {total_heads} on {tp_size} ranks"
        )
    return KVMemory.from_tensors(
        [(layers[name],) for name in names],
        first_layer=first_layer,
        first_head=tp_rank * total_heads // tp_size,  # with too few heads, neighbours share one
        opaque=packing,
    )


def _layer_number(name: str) -> int:
    numbers = [int(part) for part in name.split(".") if part.isdecimal()]
    if len(numbers) != 1:
        raise KVFerryError(f"KVFerryConnector cannot tell which layer {name} is")
    return numbers[0]


class MappableCache(TorchFunctionMode):
    """Within it, the host buffer that vLLM cuts its cache from comes from one of our pools.

    A peer on this host can map a pool, and copy and checksum in one pass. Torch's own memory it
    would have to read by system calls, which are slower and which Ubuntu forbids by default.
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
