"""Chooses tokens from logits, a whole batch at a time, on the device that holds them."""

import hashlib
import math
import secrets
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from kvferry.engine.constraints import Guide, fill_masks, mask_bytes
from kvferry.engine.step import Draw, Logprobs, Sample, SamplingParams

# Dividing float32 logits by a temperature outside this range overflows. Below it, draws are greedy.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-5, 1e30
# The penalty is finite, so that a banned token still beats the tokens that a guide has ruled out.
_BAN = 1e35


class DrawnTokens:
    """Samples one token for each draw from its row of `logits`, without waiting for the device.

    `positions` are the positions that the new tokens will have in their sequences.
    `before_masks` is as in `StepHandle.draw`.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        draws: Sequence[Draw],
        positions: Sequence[int],
        before_masks: Callable[[], None] | None = None,
    ) -> None:
        scores = _guided(_adjusted(logits, draws), draws, before_masks)
        self.tokens = tokens = _argmax(scores)
        if rows := [i for i, d in enumerate(draws) if d.params.temperature >= _MIN_TEMPERATURE]:
            index = _upload(rows, logits, torch.int64)
            params = [draws[row].params for row in rows]
            tokens[index] = _draw(scores[index].float(), params, [positions[row] for row in rows])
        self._counts = {i: n for i, d in enumerate(draws) if (n := d.params.logprobs) is not None}
        # Only the largest logit must be finite: some models rule tokens out with minus infinity.
        found = tokens, logits.amax(1), *_logprobs(logits, tokens, self._counts)
        self._on_host = [each.to("cpu", non_blocking=True) for each in found]

    def read(self) -> tuple[list[Sample], list[int]]:
        """Return the samples, and the indices of the draws whose logits are not finite.

        The caller must first wait for the device.
        """
        tokens, greatest, *found = (each.tolist() for each in self._on_host)
        logprobs = {
            row: Logprobs(chosen, tuple(zip(ids[:count], values[:count], strict=True)))
            for (row, count), chosen, values, ids in zip(self._counts.items(), *found, strict=True)
        }
        samples = [Sample(token, logprobs.get(row)) for row, token in enumerate(tokens)]
        return samples, [row for row, value in enumerate(greatest) if not math.isfinite(value)]


def _upload(values: ArrayLike, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Copy values to the device of `like`, without waiting for the forward pass."""
    return torch.as_tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def _argmax(scores: torch.Tensor) -> torch.Tensor:
    """On the CPU, NumPy's argmax and sort are vectorised, and torch's are not."""
    if scores.is_cpu:
        return torch.from_numpy(scores.float().numpy().argmax(axis=1))
    return scores.argmax(dim=1)


def _descending(scores: torch.Tensor) -> torch.Tensor:
    if scores.is_cpu:
        return torch.from_numpy(np.sort(scores.numpy(), axis=1)).flip(1)
    return scores.sort(dim=1, descending=True).values


def _adjusted(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """Apply bias, penalties and bans. Only the few logits that they affect are computed."""
    vocab_size = logits.shape[1]
    edits = [
        _edits(draw, row * vocab_size, vocab_size)
        for row, draw in enumerate(draws)
        if draw.banned or draw.params.logit_bias or draw.params.has_penalties
    ]
    if not edits:
        return logits
    places, amounts = zip(*edits, strict=True)
    index = _upload(np.concatenate(places), logits, torch.int64)
    bias, repetition, penalty = _upload(np.concatenate(amounts, axis=1), logits, torch.float32)
    scores = logits.to(torch.float32, copy=True)
    edited = scores.view(-1)[index] + bias
    edited = torch.where(edited > 0, edited / repetition, edited * repetition)
    scores.view(-1)[index] = edited.nan_to_num().clamp(-1e30, 1e30) - penalty
    return scores


def _guided(
    scores: torch.Tensor, draws: Sequence[Draw], before_masks: Callable[[], None] | None
) -> torch.Tensor:
    """The scores, with minus infinity for each token that a draw's guide rules out."""
    guides = {d.guide: d.generated for d in draws if d.guide and not d.guide.has_ended}
    if not guides:
        return scores
    width = mask_bytes(next(iter(guides)).constraint.vocab_size)
    # Use pinned memory, because a large copy from pageable memory waits for the forward pass.
    masks = torch.empty(len(guides) + 1, width, dtype=torch.uint8, pin_memory=scores.is_cuda)
    fill_masks(guides, masks.numpy()[:-1], before_masks)
    masks.numpy()[-1] = 0xFF  # for the draws that have no guide
    mask_of: dict[Guide | None, int] = {guide: row for row, guide in enumerate(guides)}
    rows = [mask_of.get(draw.guide, len(guides)) for draw in draws]
    return torch.where(_unpack(masks, rows, scores), scores, -torch.inf)


def _unpack(masks: torch.Tensor, rows: list[int], like: torch.Tensor) -> torch.Tensor:
    """Expand `masks[rows]` to booleans, with the shape and device of `like`."""
    if like.is_cpu:
        bits = np.unpackbits(masks.numpy()[rows], axis=1, count=like.shape[1], bitorder="little")
        return torch.from_numpy(bits.view(bool))
    packed = masks.to(like.device, non_blocking=True)[_upload(rows, like, torch.int64)]
    weights = _upload([1 << bit for bit in range(8)], like, torch.uint8)
    return (packed[:, :, None] & weights).flatten(1)[:, : like.shape[1]].bool()


def _edits(draw: Draw, offset: int, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices of the logits that a draw changes, and each one's bias, divisor, penalty."""
    params, biases = draw.params, dict(draw.params.logit_bias)
    prompt = draw.prompt if params.repetition_penalty != 1 else ()
    generated = draw.generated if params.has_penalties else ()
    lists = [np.asarray(ids, np.int64) for ids in (list(biases), prompt, generated, draw.banned)]
    tokens, slots = np.unique(np.concatenate(lists), return_inverse=True)
    if len(tokens) and not 0 <= tokens[0] <= tokens[-1] < vocab_size:
        raise ValueError(f"token ids must be from 0 to {vocab_size - 1}")
    biased, prompted, repeated, banned = np.split(slots, np.cumsum([len(x) for x in lists[:-1]]))

    amounts = np.zeros((3, len(tokens)))
    bias, repetition, penalty = amounts
    bias[biased] = list(biases.values())
    repetition[:] = 1
    repetition[prompted] = repetition[repeated] = params.repetition_penalty
    counts = np.bincount(repeated, minlength=len(tokens))
    penalty[:] = counts * params.frequency_penalty + (counts > 0) * params.presence_penalty
    penalty[banned] = _BAN
    return tokens + offset, amounts


def _draw(scores: torch.Tensor, params: list[SamplingParams], positions: list[int]) -> torch.Tensor:
    """Sample by the Gumbel-max trick: the largest score plus Gumbel noise follows the softmax.

    Unlike a search in the cumulative sum, this is not affected by rounding in the other logits. So
    a seed gives the same text however the sequence was batched or its KV was computed.
    """
    temperatures = [[min(each.temperature, _MAX_TEMPERATURE)] for each in params]
    scores = (scores - scores.amax(1, keepdim=True)) / _upload(temperatures, scores, torch.float32)
    if any(each.min_p for each in params):
        least = _upload([[each.min_p] for each in params], scores, torch.float32).log_()
        scores.masked_fill_(scores < least, -torch.inf)
    if any(each.top_k or each.top_p < 1 for each in params):
        scores.masked_fill_(scores < _least_kept(scores, params), -torch.inf)
    noise = torch.empty_like(scores)
    generator = torch.Generator(scores.device)
    for row, each, position in zip(noise, params, positions, strict=True):
        row.uniform_(generator=generator.manual_seed(_noise_seed(each.seed, position)))
    return _argmax(scores.sub_(noise.clamp_min_(1e-30).log_().neg_().log_()))


def _noise_seed(seed: int | None, position: int) -> int:
    if seed is None:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.blake2b(b"%x %x" % (seed, position), digest_size=8).digest())


def _least_kept(scores: torch.Tensor, params: list[SamplingParams]) -> torch.Tensor:
    """[rows, 1]: the lowest score that top-k and then top-p keep. Ties with it are kept too."""
    vocab_size = scores.shape[1]
    top_k = _upload([[min(p.top_k or vocab_size, vocab_size)] for p in params], scores, torch.int64)
    # Rounding can bring the cumulative sum to 1 early, so a top_p of 1 becomes 2, which keeps all.
    top_p = _upload([[p.top_p if p.top_p < 1 else 2] for p in params], scores, torch.float32)
    ranked = _descending(scores)
    ranked.masked_fill_(ranked < ranked.gather(1, top_k - 1), -torch.inf)
    last = torch.searchsorted(ranked.softmax(1).cumsum_(1), top_p)
    return ranked.gather(1, torch.minimum(last, top_k - 1))


def _logprobs(
    logits: torch.Tensor, tokens: torch.Tensor, counts: dict[int, int]
) -> tuple[torch.Tensor, ...]:
    """For the draws in `counts`: the chosen token's logprob, and the top logprobs and their ids."""
    if not counts:
        return ()
    index = _upload(list(counts), logits, torch.int64)
    logprobs = logits[index].float().log_softmax(1)
    chosen = logprobs.gather(1, tokens[index, None]).flatten()
    return chosen, *logprobs.topk(min(max(counts.values()), logits.shape[1]))
