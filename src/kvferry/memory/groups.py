"""What KV is, in the model's own coordinates: the buffers of layers, and how long they live."""

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import force_setattr

from kvferry.memory.arguments import as_int, as_ints, set_int, wrong_type

ELEMENT_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float8_e8m0fnu": 1,
    "float4_e2m1fn_x2": 1,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
}
PLAIN_ROLES = {1: ("latent",), 2: ("k", "v")}
"""The roles of a layer's buffers where they are not named, by their number."""
_ALIGNMENT_BYTES = 16


class Buffer(Struct, frozen=True, kw_only=True):
    """One tensor that each layer of a group keeps: keys, a latent, scales, a recurrent state."""

    role: str
    """Its name. A hand-off pairs the buffers that have the same layer and role."""
    num_heads: int
    head_dim: int
    dtype: str
    first_head: int = 0
    """The model's number for the first head held here. It differs between the ranks that shard
    the buffer, and is equal on those that replicate it."""
    num_rows: int = 1
    """In a state group, each head is a matrix of `num_rows` by `head_dim`."""

    def __post_init__(self) -> None:
        if not isinstance(self.role, str) or not self.role.isidentifier():
            raise ValueError(f"a role must be a name such as 'k_scales', not {self.role!r}")
        force_setattr(self, "role", str.__str__(self.role))
        _set_dtype(self)
        for field in ("num_heads", "head_dim", "num_rows"):
            set_int(self, field, 1)
        set_int(self, "first_head", 0)

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)

    @property
    def row_bytes(self) -> int:
        """A row is `head_dim` elements: the unit that no layout divides."""
        return self.head_dim * ELEMENT_BYTES[self.dtype]


class LayerGroup(Struct, frozen=True, kw_only=True):
    """Layers that have the same buffers and one lifetime, so that they can share pages.

    Give either `buffers`, or `num_heads`, `head_dim` and `dtype` for a K and a V that are alike.
    The lifetime is full attention, unless there is a `window` or `state` is set. Layers and heads
    are numbered as in the whole model, whichever part of it this process holds.
    """

    layers: tuple[int, ...]
    num_heads: int = 0
    head_dim: int = 0
    dtype: str = ""
    num_buffers: int = 2
    """2 for K and V, 1 for an MLA latent. With `buffers`, it becomes their number."""
    window: int | None = None
    """A token attends to this many tokens, itself included. None is full attention."""
    sink_tokens: int = 0
    """The first tokens of a sequence, which stay visible outside the window."""
    first_head: int = 0
    """The model's number for the first head held here, under tensor parallelism."""
    buffers: tuple[Buffer, ...] = ()
    state: bool = False
    """The buffers hold one value for the whole sequence, which every step overwrites."""

    def __post_init__(self) -> None:
        force_setattr(self, "layers", as_ints(self.layers, "layers"))
        if not self.layers or min(self.layers) < 0 or len(set(self.layers)) < len(self.layers):
            raise ValueError(f"layers must be distinct layer numbers, not {self.layers}")
        for field in ("sink_tokens", "first_head"):
            if getattr(self, field) is None:
                force_setattr(self, field, 0)
            set_int(self, field, 0)
        if self.window is not None:
            set_int(self, "window", 1)
        if not isinstance(self.state, bool):
            raise wrong_type("state", "True or False", self.state)
        if self.state and (self.window or self.sink_tokens):
            raise ValueError("a state group cannot have a window or sink tokens")
        if not isinstance(self.buffers, Iterable):
            raise wrong_type("buffers", "a list of Buffers", self.buffers)
        force_setattr(self, "buffers", tuple(self.buffers))
        if self.buffers:
            self._check_buffers()
            return
        if self._is_unshaped:
            raise ValueError("a layer group needs either buffers, or num_heads, head_dim and dtype")
        _set_dtype(self)
        for field in ("num_heads", "head_dim", "num_buffers"):
            set_int(self, field, 1)
        if self.num_buffers not in PLAIN_ROLES:
            raise ValueError(f"num_buffers must be 1 or 2, not {self.num_buffers}: give buffers")

    @property
    def _is_unshaped(self) -> bool:
        shape = self.num_heads, self.head_dim, self.dtype
        return all(isinstance(each, int | str | None) and not each for each in shape)

    def _check_buffers(self) -> None:
        if self.first_head or not self._is_unshaped:
            raise ValueError(
                "a group with buffers takes no num_heads, head_dim, dtype or first_head: "
                "give those to each Buffer"
            )
        for field, unset in (("num_heads", 0), ("head_dim", 0), ("dtype", "")):
            force_setattr(self, field, unset)  # a peer could not read None in their place
        for buffer in self.buffers:
            if not isinstance(buffer, Buffer):
                raise wrong_type("each of buffers", "a Buffer", buffer)
            if buffer.num_rows > 1 and not self.state:
                raise ValueError(f"buffer {buffer.role} has num_rows, which is for state groups")
        roles = [buffer.role for buffer in self.buffers]
        if len(set(roles)) < len(roles):
            raise ValueError(f"the roles of a group's buffers must differ, not {roles}")
        force_setattr(self, "num_buffers", len(roles))

    @property
    def all_buffers(self) -> tuple[Buffer, ...]:
        """Internal: a layer's buffers, in whichever way they were given."""
        return self.buffers or tuple(
            Buffer(
                role=role,
                num_heads=self.num_heads,
                head_dim=self.head_dim,
                dtype=self.dtype,
                first_head=self.first_head,
            )
            for role in PLAIN_ROLES[self.num_buffers]
        )

    @property
    def heads(self) -> range:
        """Those of the first buffer."""
        return self.all_buffers[0].heads

    @property
    def row_bytes(self) -> int:
        """That of the first buffer."""
        return self.all_buffers[0].row_bytes

    @property
    def token_bytes(self) -> int:
        """What each token adds to a sequence, which in a state group is nothing."""
        layer_bytes = sum(buffer.num_heads * buffer.row_bytes for buffer in self.all_buffers)
        return 0 if self.state else len(self.layers) * layer_bytes

    def page_bytes(self, tokens_per_page: int) -> int:
        """The size of a page in our pools. A state group's page is one sequence's whole state."""
        return len(self.layers) * sum(self.packed_bytes(as_int(tokens_per_page, "tokens_per_page")))

    def packed_bytes(self, tokens_per_page: int) -> list[int]:
        """Internal: what each buffer of one layer takes in such a page."""
        # Buffers of unequal size are padded, so that each starts where any dtype may.
        unit = _ALIGNMENT_BYTES if self.buffers else 1
        sizes = (
            math.prod((each.num_heads, self.rows_per_page(each, tokens_per_page), each.row_bytes))
            for each in self.all_buffers
        )
        return [size + -size % unit for size in sizes]

    def rows_per_page(self, buffer: Buffer, tokens_per_page: int) -> int:
        """Internal: the rows of one head in a page."""
        return buffer.num_rows if self.state else tokens_per_page

    def visible(self, num_tokens: int) -> list[range]:
        """Which of the first `num_tokens` tokens the next one attends to, in ascending order."""
        num_tokens = as_int(num_tokens, "num_tokens")
        window_start = 0 if self.window is None else num_tokens - self.window + 1
        if window_start <= self.sink_tokens:
            return [range(num_tokens)] if num_tokens else []
        return [part for part in (range(self.sink_tokens), range(window_start, num_tokens)) if part]


def _set_dtype(struct: Buffer | LayerGroup) -> None:
    if not isinstance(struct.dtype, str) or struct.dtype not in ELEMENT_BYTES:
        raise ValueError(f"unknown dtype {struct.dtype!r}: use one of {list(ELEMENT_BYTES)}")
    force_setattr(struct, "dtype", str.__str__(struct.dtype))  # a subclass cannot be sent
