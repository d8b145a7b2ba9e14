import pytest

from kvferry.serve.api import ApiError
from kvferry.serve.worker.text import Detokenizer
from kvferry.serve.worker.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """In Llama 2's style: spaces are marks, the first is dropped, and unknown text is bytes."""
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    folder = tmp_path_factory.mktemp("sentencepiece")
    LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")]).save_pretrained(folder)
    return Tokenizer(str(folder), max_tokens=100)


def test_a_continuation_keeps_its_leading_space_and_its_characters(sentencepiece):
    first, *rest = sentencepiece.encode("a a ⛴é a", add_special_tokens=False)
    detokenizer = Detokenizer(sentencepiece.decoder(), [first])
    assert list(filter(None, map(detokenizer.push, rest))) == [" a", " ", "⛴", "é", " a"]


def test_the_bytes_of_the_tokens_spell_the_text(sentencepiece, llama):
    for tokenizer, start in ((sentencepiece, " "), (Tokenizer(llama, max_tokens=100), "")):
        tokens = tokenizer.encode("a a ⛴é", add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == start + "a a ⛴é"


def test_a_huge_text_is_refused_by_its_beginning(sentencepiece):
    with pytest.raises(ApiError, match="more than twice as many"):
        sentencepiece.encode("a " * 10**7)
