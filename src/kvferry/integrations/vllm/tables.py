"""vLLM's block tables: which of a request's blocks a copy reads, fills, or fills in part.

vLLM gives a request one table for each of its KV cache groups, indexed by position.
"""

from typing import Any

from msgspec import Struct

NULL_BLOCK = 0
"""It stands in a table for positions that need no block any more."""


class BlockTable(Struct, frozen=True):
    lifetime: str
    """`full`, `window` or `state`. Any other names one that the connector refuses."""
    block_size: int
    window: int | None
    specs: dict[str, Any]
    """vLLM's description of each layer's cache on this rank, by the layer's name."""

    def to_move(self, blocks: list[int], num_tokens: int) -> list[int]:
        """Recurrent state lies in the block of the last token that went into it."""
        last = (num_tokens - 1) // self.block_size
        return blocks[last : last + 1] if self.lifetime == "state" else blocks[: last + 1]

    def to_save(self, blocks: list[int], num_tokens: int) -> list[int] | None:
        """As `to_move`, without the blocks behind the window. None if vLLM has freed any other."""
        moved = self.to_move(blocks, num_tokens)
        first = max(num_tokens - self.window + 1, 0) // self.block_size if self.window else 0
        if len(blocks) * self.block_size < num_tokens or NULL_BLOCK in moved[first:]:
            return None
        return [NULL_BLOCK] * first + moved[first:]

    def behind_window(self, blocks: list[int], start: int, end: int) -> list[int]:
        """The new blocks in which a load skips tokens, because no later token sees them."""
        if self.window is None or end - self.window < start:
            return []
        reached = blocks[start // self.block_size : (end - self.window) // self.block_size + 1]
        return [block for block in reached if block != NULL_BLOCK]

    def partly_filled(self, blocks: list[int], start: int, end: int) -> list[int]:
        """All new blocks in which that load leaves some rows as they were."""
        has_tail = self.lifetime != "state" and end % self.block_size
        tail = [blocks[end // self.block_size]] if has_tail else []
        return self.behind_window(blocks, start, end) + tail
