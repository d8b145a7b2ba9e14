"""Describes a model's KV: the buffers that each layer keeps, and for how long it keeps them."""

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
"""The default roles of a layer's buffers, by the number of buffers."""
_ALIGNMENT_BYTES = 16


class Buffer(Struct, frozen=True, kw_only=True):
    """One tensor that each layer of a group keeps, such as keys, a latent, scales or state.

    Pass buffers to `LayerGroup` when a layer keeps anything other than a K and a V of one shape.
    Raises `ValueError` or `TypeError` if a field is invalid.
    """

    role: str
    """The buffer's name, such as `k` or `k_scales`. It must be a Python identifier. A hand-off
    pairs the buffers that have the same layer and role."""
    num_heads: int
    """The number of heads on this rank."""
    head_dim: int
    """The number of elements that one head stores for one token, or in one row of its state."""
    dtype: str
    """The name of a torch dtype, such as `"bfloat16"` or `"float8_e4m3fn"`."""
    first_head: int = 0
    """The index, in the whole model, of this rank's first head. It differs between ranks that shard
    the buffer, and is equal on ranks that replicate it."""
    num_rows: int = 1
    """In a state group, each head is a matrix of `num_rows` by `head_dim`. Otherwise it is 1."""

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
        """The indices, in the whole model, of the heads on this rank."""
        return range(self.first_head, self.first_head + self.num_heads)

    @property
    def row_bytes(self) -> int:
        """The size in bytes of one row of `head_dim` elements, which is always contiguous."""
        return self.head_dim * ELEMENT_BYTES[self.dtype]


class LayerGroup(Struct, frozen=True, kw_only=True):
    """Layers that keep the same buffers for the same length of time, and so can share pages.

    Give either `buffers`, or `num_heads`, `head_dim` and `dtype` for a K and a V of the same shape.
    The layers use full attention, unless there is a `window` or `state` is set. Layers and heads
    are numbered as in the whole model, even if this rank has only some of them.

    Raises `ValueError` or `TypeError` if a field is invalid, or if both forms are given.
    """

    layers: tuple[int, ...]
    """The indices, in the whole model, of the layers in this group. They must be distinct."""
    num_heads: int = 0
    """The number of KV heads on this rank. Leave it unset if you give `buffers`."""
    head_dim: int = 0
    """The number of elements in one head's K or V for one token. Leave it unset with `buffers`."""
    dtype: str = ""
    """The name of a torch dtype, such as `"bfloat16"`. Leave it unset with `buffers`."""
    num_buffers: int = 2
    """2 for buffers with the roles `k` and `v`, or 1 for an MLA latent with the role `latent`. If
    you give `buffers`, it is set to their number."""
    window: int | None = None
    """The size of a sliding window: a token attends to this many tokens, itself included. None
    means full attention."""
    sink_tokens: int = 0
    """The number of tokens at the start of a sequence that stay visible outside the window."""
    first_head: int = 0
    """Under tensor parallelism, the index in the whole model of this rank's first head. Leave it
    unset with `buffers`, which each have their own."""
    buffers: tuple[Buffer, ...] = ()
    """The tensors that each layer keeps, if they are not simply a K and a V of one shape."""
    state: bool = False
    """Whether the buffers are recurrent state: one value for the whole sequence, which every step
    overwrites. A state group cannot have a window or sink tokens."""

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
            # A caller may have passed None, which a peer would fail to decode.
            force_setattr(self, field, unset)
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
        """Internal: a layer's buffers, whether given as `buffers` or in the short form."""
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
        """The indices, in the whole model, of the first buffer's heads on this rank."""
        return self.all_buffers[0].heads

    @property
    def row_bytes(self) -> int:
        """The size in bytes of one row of the first buffer: one head's values for one token."""
        return self.all_buffers[0].row_bytes

    @property
    def token_bytes(self) -> int:
        """The bytes of KV that one token takes in all the group's layers, or 0 for state."""
        layer_bytes = sum(buffer.num_heads * buffer.row_bytes for buffer in self.all_buffers)
        return 0 if self.state else len(self.layers) * layer_bytes

    def page_bytes(self, tokens_per_page: int) -> int:
        """The size in bytes of one page in a kvferry pool, for all the group's layers.

        A state group's page is one sequence's whole state, whatever `tokens_per_page` is.
        """
        return len(self.layers) * sum(self.packed_bytes(as_int(tokens_per_page, "tokens_per_page")))

    def packed_bytes(self, tokens_per_page: int) -> list[int]:
        """Internal: the bytes that each buffer of one layer takes in a packed page."""
        # Explicit buffers are padded, so that the next one is aligned for any dtype.
        unit = _ALIGNMENT_BYTES if self.buffers else 1
        sizes = (
            math.prod((each.num_heads, self.rows_per_page(each, tokens_per_page), each.row_bytes))
            for each in self.all_buffers
        )
        return [size + -size % unit for size in sizes]

    def rows_per_page(self, buffer: Buffer, tokens_per_page: int) -> int:
        """Internal: the number of rows that one head has in a page."""
        return buffer.num_rows if self.state else tokens_per_page

    def visible(self, num_tokens: int) -> list[range]:
        """The tokens that the next token attends to, out of the `num_tokens` before it.

        Returns non-empty ranges in ascending order: one for all the tokens, or the sink tokens and
        the window if there is a gap before the window.
        """
        num_tokens = as_int(num_tokens, "num_tokens")
        window_start = 0 if self.window is None else num_tokens - self.window + 1
        if window_start <= self.sink_tokens:
            return [range(num_tokens)] if num_tokens else []
        return [part for part in (range(self.sink_tokens), range(window_start, num_tokens)) if part]


def _set_dtype(struct: Buffer | LayerGroup) -> None:
    if not isinstance(struct.dtype, str) or struct.dtype not in ELEMENT_BYTES:
        raise ValueError(f"unknown dtype {struct.dtype!r}: use one of {list(ELEMENT_BYTES)}")
    # Convert a subclass of str to a plain str, because msgspec cannot encode subclasses.
    force_setattr(struct, "dtype", str.__str__(struct.dtype))
