"""Text as it streams: the tokenizer's own decoding, cut at stop strings."""

import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.serve.worker.detokenizer import (
    Detokenizer,
    StopFilter,
    decoding_context,
    incomplete_suffix,
)
from kvferry.serve.worker.tokenizer import Tokenizer
from tests.tiny_tokenizers import KINDS, save_tokenizer_of_kind

PROPERTY = settings(max_examples=400, deadline=None, derandomize=True)


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, tmp_path_factory):
    return Tokenizer(save_tokenizer_of_kind(tmp_path_factory.mktemp("t"), request.param), 100)


@functools.cache
def token_lists(tokenizer):
    """A strategy for any tokens, special and unknown ones too, mixed with those of real text."""
    texts = st.text("ab \n\ufffdé⛴😀", max_size=4).map(lambda text: tokenizer.encode(text, False))
    ids = st.integers(0, tokenizer.size + 2) | st.sampled_from(sorted(tokenizer.special_tokens))
    parts = st.lists(texts | st.lists(ids, max_size=6), max_size=8)
    return parts.map(lambda lists: [token for each in lists for token in each])


def continuation(tokenizer, prompt, tokens, skip=True, **options):
    context, hidden = decoding_context(prompt, tokenizer, skip), tokenizer.hidden_tokens(skip)
    detokenizer = Detokenizer(tokenizer, hidden, context, **options)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@PROPERTY
@given(data=st.data(), skip=st.booleans())
def test_the_prompts_text_and_the_answers_are_the_decoding_of_all_tokens(tokenizer, data, skip):
    tokens = data.draw(token_lists(tokenizer))
    cut = data.draw(st.integers(0, len(tokens)))
    prompt, answer = tokens[:cut], tokens[cut:]
    start, whole = (tokenizer.backend.decode(x, skip_special_tokens=skip) for x in (prompt, tokens))
    context = decoding_context(prompt, tokenizer, skip)
    echo = start.removesuffix(incomplete_suffix(start, context, tokenizer))

    if whole.startswith(start):
        assert start + "".join(continuation(tokenizer, prompt, answer, skip)) == whole
    if whole.startswith(echo):
        rest = continuation(tokenizer, prompt, answer, skip, repeats_incomplete_suffix=True)
        assert echo + "".join(rest) == whole
    else:  # A bad byte spoils a whole run of byte tokens, the prompt's part of it too.
        assert context[-1] in tokenizer.byte_tokens


def test_a_leading_space_survives_a_prompt_that_ends_in_special_tokens(tokenizer):
    first, *rest = tokenizer.encode("a a b", False)
    prompt = [first, *[min(tokenizer.eos_tokens)] * 9]
    assert "".join(continuation(tokenizer, prompt, rest)) == " a b"


def test_a_character_that_spans_tokens_comes_whole_and_at_once(llama):
    texts = continuation(Tokenizer(llama, 100), [], "aé⛴😀".encode())
    assert texts == ["a", "", "é", "", "", "⛴", "", "", "", "😀", ""]


def test_an_answer_completes_the_character_that_its_prompt_began(llama):
    first, *rest = "⛴!".encode()
    assert "".join(continuation(Tokenizer(llama, 100), [first], rest)) == "⛴!"


def test_endless_malformed_text_is_not_held_back(llama):
    assert continuation(Tokenizer(llama, 100), [], [0xFF] * 99) == ["", *"\ufffd" * 99]


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_do_not_depend_on_how_the_text_is_cut(include):
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=20))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 6))) for _ in range(2)]
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = text[: min(ends)[not include]] if ends else text

        stop_filter, shown, rest = StopFilter(stops, include), "", text
        while rest and stop_filter.stop is None:
            size = rng.randint(1, 4)
            shown, rest = shown + stop_filter.push(rest[:size]), rest[size:]
        assert (shown + stop_filter.flush(), stop_filter.stop in stops) == (expected, bool(ends))


def test_only_text_that_could_begin_a_stop_is_held_back():
    stop_filter = StopFilter(["END"], include_stop=False)
    assert [stop_filter.push(text) for text in ("the E", "N", "VOY")] == ["the ", "", "ENVOY"]
