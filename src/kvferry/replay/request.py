"""One request of a trace, and the made-up tokens that stand for its prompt."""

import numpy as np
import numpy.typing as npt
from msgspec import Struct

Keys = npt.NDArray[np.uint64]
Tokens = npt.NDArray[np.uint32]


class TraceRequest(Struct, frozen=True):
    arrival_s: float
    input_tokens: int
    output_tokens: int
    tokens_per_id: int
    """How many tokens each of the trace's `hash_ids` stands for."""
    keys: bytes
    """A 64-bit hash of each id, packed. No other prompt shares tokens past the last key."""
    number: int = 0
    """The request's position in the trace, which seeds the tokens that it does not share."""

    def prompt(self, vocab_size: int = 2**32) -> Tokens:
        """Token ids below `vocab_size` that share prefixes exactly as the trace says.

        In a small vocabulary, different ids may happen to start with the same few tokens.
        """
        # An id's tokens alternate between the halves of its key, so different ids diverge within
        # two tokens.
        keys, num_pairs = np.frombuffer(self.keys, np.uint64), -(-self.tokens_per_id // 2)
        shared = keys.repeat(num_pairs).view(np.uint32).reshape(-1, 2 * num_pairs)
        tokens = shared[:, : self.tokens_per_id].ravel()[: self.input_tokens]
        if len(tokens) < self.input_tokens:
            tokens = np.concatenate([tokens, self._own_tokens(self.input_tokens - len(tokens))])
        if vocab_size == 2**32:
            return tokens
        places = np.arange(len(tokens), dtype=np.uint64) << np.uint64(32)
        return (scramble(places + tokens) % np.uint64(vocab_size)).astype(np.uint32)

    def answer(self) -> Tokens:
        """No trace says what was generated, so these tokens are in no other request."""
        return ~self._own_tokens(self.output_tokens)

    def _own_tokens(self, count: int) -> Tokens:
        key = scramble(np.array([~self.number]).view(np.uint64))
        return key.repeat(count // 2 + 1).view(np.uint32)[:count]


def scramble(numbers: Keys) -> Keys:
    """Apply SplitMix64's finalizer, which is one to one and makes close numbers unrelated."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))
