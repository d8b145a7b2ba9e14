"""Identifies the images and other embeddings in a prompt, which its token ids do not."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple, force_setattr

from kvferry.memory.arguments import set_int, wrong_type


class Content(Struct, frozen=True, array_like=True):
    """Marks a range of a prompt's tokens as placeholders for an image, audio or other embedding.

    Prompts with different images can have the same placeholder token ids. The digest tells them
    apart, so that the KV of one is never reused for the other. Raises `ValueError` if the range is
    empty or negative, and `TypeError` if the digest is not bytes or is empty.
    """

    start: int
    """The position in the prompt of the first placeholder token."""
    end: int
    """The position after the last placeholder token."""
    digest: bytes
    """A hash of the content, and of any setting that changes its embedding."""

    def __post_init__(self) -> None:
        set_int(self, "start", 0)
        set_int(self, "end", self.start + 1)
        if not isinstance(self.digest, bytes | bytearray) or not self.digest:
            raise wrong_type("a content's digest", "the bytes of a hash", self.digest)
        force_setattr(self, "digest", bytes(self.digest))


def read_contents(contents: Iterable[Content], num_tokens: int) -> tuple[Content, ...]:
    """Check a caller's contents, and sort them by position. Each must start before `num_tokens`."""
    if not isinstance(contents, Iterable):
        raise wrong_type("contents", "a list of Contents", contents)
    found = tuple(contents)
    for content in found:
        if not isinstance(content, Content):
            raise wrong_type("each of contents", "a Content", content)
        if content.start >= num_tokens:
            raise ValueError(f"a content starts at {content.start}, past the {num_tokens} tokens")
    return tuple(sorted(found, key=astuple))
