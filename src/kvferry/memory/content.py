"""What a prompt's KV depends on beside its tokens."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple, force_setattr

from kvferry.memory.arguments import set_int, wrong_type


class Content(Struct, frozen=True, array_like=True):
    """Tokens `start` to `end` are placeholders for an image, a sound or any other embedding."""

    start: int
    end: int
    digest: bytes
    """A hash of that content, and of any setting that changes its embedding."""

    def __post_init__(self) -> None:
        set_int(self, "start", 0)
        set_int(self, "end", self.start + 1)
        if not isinstance(self.digest, bytes | bytearray) or not self.digest:
            raise wrong_type("a content's digest", "the bytes of a hash", self.digest)
        force_setattr(self, "digest", bytes(self.digest))


def read_contents(contents: Iterable[Content], num_tokens: int) -> tuple[Content, ...]:
    """The contents in the order of their tokens. Each must begin within the `num_tokens`."""
    if not isinstance(contents, Iterable):
        raise wrong_type("contents", "a list of Contents", contents)
    found = tuple(contents)
    for content in found:
        if not isinstance(content, Content):
            raise wrong_type("each of contents", "a Content", content)
        if content.start >= num_tokens:
            raise ValueError(f"a content starts at {content.start}, past the {num_tokens} tokens")
    return tuple(sorted(found, key=astuple))
