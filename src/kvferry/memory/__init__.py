"""The bottom layer: elastic memory pools, descriptions of KV pages, and the kernels that copy them.

Start with `groups.py`, which describes a model's KV, and `layout.py`, which says where that KV is
in memory. Then read `pool.py`. The files fall into five sets:

- Describing KV: `groups`, `layout`, `tensors` (an engine's own tensors) and `content`.
- Getting memory: `pool` is the interface, `cuda_pool` and `host_pool` implement it, and `allocate`
  chooses between them. `plain` deals with memory outside pools.
- Sharing memory between processes: `backing` describes the physical chunks, and `mappings` imports
  them. `shared` does this for named tensors. `cross_memory` copies what cannot be mapped.
- Planning a copy: `grid` turns page numbers and tokens into addresses, `route` pairs two layouts,
  and `spans` holds the result. `page_lists`, `overlap` and `address_table` check a plan.
- Running a copy: `copier` is the interface to `host_kernels` and `cuda_kernels`, which compute the
  `checksum` as they copy. `cuda_route` is the fast path of a hand-off on a GPU.

The other files wrap the system (`cuda`, `host`, `cgroups`) or check how the library is called
(`arguments`, `lifetime`).

Three words recur. A *row* is one token's values for one head of one buffer. A *plane* is one head
of one buffer in one layer. A *token run* is consecutive tokens within one page.
"""

from kvferry.memory.allocate import granularity, make_pool
from kvferry.memory.content import Content
from kvferry.memory.device import HOST, Device, Event, OutOfMemoryError, record_event
from kvferry.memory.groups import Buffer, LayerGroup
from kvferry.memory.layout import NO_PAGE, KVMemory, PageLayout
from kvferry.memory.pool import Pool

__all__ = [
    "HOST",
    "NO_PAGE",
    "Buffer",
    "Content",
    "Device",
    "Event",
    "KVMemory",
    "LayerGroup",
    "OutOfMemoryError",
    "PageLayout",
    "Pool",
    "granularity",
    "make_pool",
    "record_event",
]
