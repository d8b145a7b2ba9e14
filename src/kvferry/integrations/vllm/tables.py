"""Works out which blocks of a request's block table a copy reads, fills, or fills in part.

vLLM gives a request one block table for each KV cache group. Entry `i` is the id of the block for
the tokens from `i * block_size` on. The methods here take such a list as `blocks`.
"""

from typing import Any

from msgspec import Struct

NULL_BLOCK = 0
"""The id of vLLM's null block, which fills the entries whose blocks are no longer needed."""


class BlockTable(Struct, frozen=True):
    """Describes one KV cache group, and so how to read any request's block table for it."""

    lifetime: str
    """`full`, `window` or `state`. For a group that the connector refuses, vLLM's name for it."""
    block_size: int
    window: int | None
    specs: dict[str, Any]
    """vLLM's `KVCacheSpec` for each of the group's layers on this rank, by the layer's name."""

    def to_move(self, blocks: list[int], num_tokens: int) -> list[int]:
        """Return the blocks to copy for the first `num_tokens` tokens.

        Recurrent state is a single block: that of the last token that went into the state.
        """
        last = (num_tokens - 1) // self.block_size
        return blocks[last : last + 1] if self.lifetime == "state" else blocks[: last + 1]

    def to_save(self, blocks: list[int], num_tokens: int) -> list[int] | None:
        """Like `to_move`, but with the null block in place of those behind the window.

        Return None if a block that the save needs is missing or has been freed.
        """
        moved = self.to_move(blocks, num_tokens)
        first = max(num_tokens - self.window + 1, 0) // self.block_size if self.window else 0
        if len(blocks) * self.block_size < num_tokens or NULL_BLOCK in moved[first:]:
            return None
        return [NULL_BLOCK] * first + moved[first:]

    def behind_window(self, blocks: list[int], start: int, end: int) -> list[int]:
        """Return the blocks in which a load of tokens `start` to `end` leaves some tokens out.

        A load copies only the window, because no later token attends to anything before it.
        """
        if self.window is None or end - self.window < start:
            return []
        reached = blocks[start // self.block_size : (end - self.window) // self.block_size + 1]
        return [block for block in reached if block != NULL_BLOCK]

    def partly_filled(self, blocks: list[int], start: int, end: int) -> list[int]:
        """Return `behind_window`, and also the last block if the load ends within it."""
        has_tail = self.lifetime != "state" and end % self.block_size
        tail = [blocks[end // self.block_size]] if has_tail else []
        return self.behind_window(blocks, start, end) + tail
