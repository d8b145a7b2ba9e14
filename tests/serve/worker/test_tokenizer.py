import pytest

from kvferry.serve.api import ApiError
from kvferry.serve.worker.tokenizer import Tokenizer
from tests.tiny_tokenizers import save_tokenizer_of_kind


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(save_tokenizer_of_kind(tmp_path_factory.mktemp("t"), "byte-fallback"), 100)


def test_the_bytes_of_the_tokens_spell_the_text(sentencepiece, llama):
    for tokenizer, start in ((sentencepiece, " "), (Tokenizer(llama, max_tokens=100), "")):
        tokens = tokenizer.encode("a a ⛴é", add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == start + "a a ⛴é"


def test_a_huge_text_is_refused_by_its_beginning(sentencepiece):
    with pytest.raises(ApiError, match="more than twice as many"):
        sentencepiece.encode("a " * 10**7)
