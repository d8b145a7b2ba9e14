"""A prompt's real tokens, and the names that workers give its pages."""

from array import array

from kvferry.cache.chain import TOKEN_BYTES, HashChain
from kvferry.cache.events import snapshot_hash
from kvferry.serve.api.changes import as_numbers, shorten

MAX_MATCHED_TOKENS = 2**20
"""Looking up more of a prompt than this would hold up other requests."""


class TokenIds:
    """Pages are hashed only as far as they are asked for: of a fresh prompt, the first few."""

    def __init__(self, ids: "array[int]", salt: str | None, model: str | None = None) -> None:
        self.ids = ids
        self.salt = salt
        self.model = model
        """In vLLM, this may name an adapter."""
        self._chains: dict[int, tuple[HashChain, list[int]]] = {}
        self._blocks: dict[tuple[int, int], list[int]] = {}

    @property
    def num_matchable(self) -> int:
        """A worker must run a prompt's last token, whatever it has cached."""
        return max(0, min(len(self.ids) - 1, MAX_MATCHED_TOKENS))

    def page_names(self, size: int, count: int) -> list[int]:
        """In a kvferry worker's cache: the name of the salt, then of the first `count` pages."""
        if size not in self._chains:
            self._chains[size] = HashChain(self.salt, None, ()), []
        chain, names = self._chains[size]
        if len(names) <= count:
            chain.tokens += self.ids[len(chain.tokens) : count * size]
            chain.advance(size)
            names += as_numbers(shorten(chain.hashes[len(names) :]))
        return names[: count + 1]

    def snapshot_name(self, size: int, position: int) -> int:
        """The name of the recurrent state after that many tokens."""
        index, rest = divmod(position, size)
        names = self.page_names(size, index)
        if not rest:
            return names[-1]
        tokens = self.ids[position - rest : position].tobytes()
        return as_numbers(shorten([snapshot_hash(self._chains[size][0].hashes[index], tokens)]))[0]

    def block_names(self, size: int, count: int, root: int) -> list[int]:
        """The first `count` pages as `name_blocks` names them."""
        names = self._blocks.setdefault((size, root), [])
        if len(names) < count:
            tokens = self.ids[len(names) * size : count * size]
            names += name_blocks(names[-1] if names else root, tokens, size)
        return names[:count]


def name_blocks(parent: int, tokens: "array[int]", size: int) -> list[int]:
    """Names for vLLM's blocks. Its own hashes depend on a seed that only its process knows."""
    data, step = tokens.tobytes(), size * TOKEN_BYTES
    return [parent := hash((parent, data[at : at + step])) for at in range(0, len(data), step)]
