"""Tests a loaded model for faults that show only with its real weights and arithmetic."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvferry.engine.model.discovery import Refusal
from kvferry.engine.model.facts import ModelFacts
from kvferry.engine.model.hooks import ScoreParams, using
from kvferry.engine.model.recurrent import MixerCall, StatePages

_TOKENS = (11, 12, 13, 14, 15, 13, 16, 11)
_EQUAL_PAIRS = ((0, 7), (2, 5))
"""Pairs of indices with the same token and position, but different tokens before them."""


def run_isolated(
    module: Any,
    facts: ModelFacts,
    device: torch.device,
    positions: Tensor | None = None,
    tries_mixers: bool = False,
) -> Tensor:
    """Run a few test tokens without any cache, each seeing only itself, and return their logits."""
    tokens = torch.tensor([_TOKENS], device=device) % facts.vocab_size
    every = torch.arange(len(_TOKENS), device=device)
    with using(context := _IsolatedContext(facts, tries_mixers)):
        output = module(
            input_ids=tokens, position_ids=positions, logits_to_keep=every, use_cache=False
        )
    context.finish()
    found: Tensor = output.logits[0]
    return found


def check_model(module: Any, facts: ModelFacts, device: torch.device) -> None:
    """Refuse a model whose sequences cannot be packed into one step, or cut into several."""
    tokens = torch.tensor([_TOKENS], device=device) % facts.vocab_size
    in_order = torch.arange(len(_TOKENS), device=device)
    logits = partial(run_isolated, module, facts, device)
    packed = logits(tokens - tokens.min(), tries_mixers=True)
    if not all(
        _are_close(packed[first], packed[second], facts.dtype) for first, second in _EQUAL_PAIRS
    ):
        raise Refusal(
            "it ignores position_ids, or mixes tokens outside attention and transformers' cache"
        )
    if not _are_close(logits(in_order[None]), logits(None), facts.dtype):
        raise Refusal("it does not number its positions from 0")


class _IsolatedContext:
    """A `Context` in which each token sees only itself."""

    def __init__(self, facts: ModelFacts, tries_mixers: bool) -> None:
        self._attention_calls = list(reversed(facts.structure.attention_calls))
        self._dtype = facts.dtype
        self._untried = {mixer.states for mixer in facts.structure.mixers if tries_mixers}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: ScoreParams) -> Tensor:
        expected = self._attention_calls.pop()
        shape = key.shape[1], key.shape[3], value.shape[3]
        if shape != (expected.num_heads, expected.key_dim, expected.value_dim):
            raise Refusal(f"layer {expected.layer}'s KV has another shape when it has no cache")
        if {str(x.dtype) for x in (query, key, value)} != {f"torch.{self._dtype}"}:
            raise Refusal(f"layer {expected.layer}'s attention is not in {self._dtype}")
        # Make the output depend on the query and the key, so that a wrong position shows in it.
        share = query.shape[1] // key.shape[1]
        key, value = (x.repeat_interleave(share, 1) for x in (key, value))
        gate = 1 + torch.tanh((query[..., :1] + key[..., :1]) * scores.scale)
        return (value * gate).transpose(1, 2).contiguous()

    def mix(self, call: MixerCall) -> Tensor:
        if call.mixer.states in self._untried:
            self._untried.remove(call.mixer.states)
            _try_mixer(call, self._dtype)
        return call.run(lambda x: x.transpose(0, 1), None).transpose(0, 1)

    def tokens_still_needed(self) -> None:
        return None

    def finish(self) -> None:
        if self._attention_calls:
            raise Refusal("it skips some of its attention when it has no cache")


def _try_mixer(call: MixerCall, dtype: str) -> None:
    """Check that prefill chunks do not change a mixer's output, and that it reads all its state."""
    device, described = call.input.device, call.mixer.states
    scratch = [
        torch.zeros(s.shape, dtype=getattr(torch, s.dtype), device=device) for s in described
    ]
    page = torch.zeros(1, dtype=torch.int64, device=device)
    states = [StatePages(s, t.data_ptr(), 0, page) for s, t in zip(described, scratch, strict=True)]

    def run(start: int, end: int) -> Tensor:
        return call.run(lambda x: x[:, start:end], states)

    chunks = torch.cat([run(0, 3), run(3, 4), run(4, len(_TOKENS))], 1)
    is_right = _are_close(chunks, call.run(lambda x: x, None), dtype, slack=4)
    # A NaN in any one state tensor must reach the output, or the mixer ignores that tensor.
    for spoiled in scratch:
        for tensor in scratch:
            tensor.fill_(torch.nan if tensor is spoiled else 0)
        is_right &= bool(run(0, 3).isnan().any())
    if not is_right:
        raise Refusal("its recurrent layers cannot go on from their state with a chunk of tokens")


def _are_close(found: Tensor, expected: Tensor, dtype: str, slack: int = 1) -> bool:
    """Compare within the dtype's precision. NaN counts as close, since it proves no difference."""
    tolerance = slack * max(4 * torch.finfo(getattr(torch, dtype)).eps, 1e-4)
    return not (found.float() - expected.float()).norm() > tolerance * expected.float().norm()
