import random

import pytest

from kvferry.serve.worker.text import Detokenizer, StopFilter


def decode_bytes(tokens):
    return bytes(tokens).decode(errors="replace")


def pieces_of(detokenizer, tokens):
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_a_character_that_spans_tokens_comes_whole():
    pieces = pieces_of(Detokenizer(decode_bytes, []), "aé⛴😀".encode())
    assert list(filter(None, pieces)) == ["a", "é", "⛴", "😀"]


def test_the_pieces_add_up_to_the_whole_text_even_if_it_is_malformed():
    rng = random.Random(0)
    for _ in range(300):
        tokens, prompt = rng.choices(range(256), k=30), rng.choices(range(256), k=5)
        if not decode_bytes(prompt[-4:]).endswith("\ufffd"):
            pieces = pieces_of(Detokenizer(decode_bytes, prompt), tokens)
            assert "".join(pieces) == decode_bytes(tokens)


def test_a_leading_space_survives_a_decoder_that_strips_it():
    words = [" a", " b", ""]

    def decode(tokens):
        return "".join(words[token] for token in tokens).removeprefix(" ")

    assert "".join(pieces_of(Detokenizer(decode, [0]), [1, 2, 2, 0])) == " b a"


def test_endless_malformed_text_is_not_held_back_for_ever():
    detokenizer = Detokenizer(decode_bytes, [])
    assert any(detokenizer.push(0xFF) for _ in range(100))


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_do_not_depend_on_how_the_text_is_cut(include):
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=20))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 6))) for _ in range(2)]
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = text[: min(ends)[not include]] if ends else text

        stop_filter, shown, rest = StopFilter(stops, include), "", text
        while rest and not stop_filter.stopped:
            size = rng.randint(1, 4)
            shown, rest = shown + stop_filter.push(rest[:size]), rest[size:]
        assert (shown + stop_filter.flush(), stop_filter.stopped) == (expected, bool(ends))


def test_only_text_that_could_begin_a_stop_is_held_back():
    stop_filter = StopFilter(["END"], include_stop=False)
    assert [stop_filter.push(text) for text in ("the E", "N", "VOY")] == ["the ", "", "ENVOY"]
