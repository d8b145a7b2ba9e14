"""Token masks, over a vocabulary in which each token is one byte."""

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from kvferry.engine.constraints import Constraint, Guide, fill_masks, mask_bytes

BYTES = LLTokenizer("byte")
A, B, C, END = *b"abc", BYTES.eos_token


def constraint(regex=None, **rules):
    matcher = regex and LLMatcher(BYTES, LLMatcher.grammar_from_regex(regex), log_level=0)
    return Constraint(BYTES.vocab_size, matcher, **rules)


def allowed(guide, generated):
    masks = np.empty((1, mask_bytes(BYTES.vocab_size)), np.uint8)
    fill_masks({guide: generated}, masks)
    return set(np.flatnonzero(np.unpackbits(masks, count=BYTES.vocab_size, bitorder="little")))


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize(("regex", "after_b"), [("a[bc]", {END}), ("a[bc]c?", {C, END})])
def test_a_grammar_that_has_ended_allows_only_the_end_token_for_ever(regex, after_b, is_timed):
    """With `ignore_eos`, a choice goes on drawing after its end token."""
    guide, generated = Guide(constraint(regex)), []
    for token, expected in [(A, {A}), (B, {B, C}), (END, after_b), *[(END, {END})] * 3]:
        guide.constraint.is_timed = is_timed
        found = allowed(guide, generated)
        assert guide.constraint.error is None
        assert found == expected
        generated.append(token)


def test_a_bad_word_rules_out_only_the_token_that_would_complete_it():
    guide = Guide(constraint(allowed=[A, B, C], bad_words=[[C], [A, A, B]]))
    assert allowed(guide, [A]) == allowed(guide, [A, A, A, B]) == {A, B}
    assert allowed(guide, [B, A, A]) == {A}


def test_rules_that_leave_no_token_are_an_error_and_mask_nothing():
    guide = Guide(constraint("[ab]", allowed=[B, C], bad_words=[[B]]))
    assert len(allowed(guide, [])) == BYTES.vocab_size
    assert "rule out every token" in guide.constraint.error


def test_other_threads_are_given_work_once_and_before_the_masks_are_computed():
    guides = {Guide(constraint("ab")): generated for generated in ([], [A])}
    masks, seen = np.empty((2, mask_bytes(BYTES.vocab_size)), np.uint8), []
    fill_masks(guides, masks, lambda: seen.append(masks.min()))
    assert seen == [0xFF]
    assert np.unpackbits(masks, axis=1, bitorder="little").argmax(axis=1).tolist() == [A, B]
