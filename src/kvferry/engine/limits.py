"""The scheduler's settings, and the check that refuses requests which could never finish."""

from typing import Literal

from msgspec import Struct

from kvferry.cache import KVCacheManager
from kvferry.engine.request import RefusedError, Request


class SchedulerConfig(Struct, frozen=True, kw_only=True):
    vocab_size: int
    max_model_len: int
    max_batch_size: int = 64
    """The most sequences in a step. Spare index slots let KV arrive while the batch is full."""
    max_batch_tokens: int = 2048
    max_scored_tokens: int | None = None
    """The most prompt tokens that one step may score. None means `max_batch_tokens`."""
    max_queue: int = 4096
    patience_s: float = 1.0
    """A request that has waited this long for memory may preempt the ones that overtook it."""
    on_handoff_failure: Literal["recompute", "fail"] = "recompute"


def check(request: Request, config: SchedulerConfig, cache: KVCacheManager) -> int:
    """Return how many tokens the request may generate, or raise `RefusedError`."""
    length, least = len(request.prompt), max(request.max_tokens or 1, request.min_tokens)
    if not length:
        raise RefusedError("prompt", "the prompt is empty")
    if request.send and request.receives:
        raise RefusedError("kv_transfer_params", "a request cannot both send and receive KV")
    if request.prefix and not 0 < request.prefix.num_tokens < length:
        raise RefusedError("kv_transfer_params", "a prefix must be shorter than its prompt")
    if request.n < 1 or (request.max_tokens is not None and request.max_tokens < 1):
        raise ValueError("n and max_tokens must be at least 1")
    if request.max_tokens and request.min_tokens > request.max_tokens:
        raise RefusedError(
            "min_tokens", f"min_tokens={request.min_tokens} exceeds max_tokens={request.max_tokens}"
        )

    # The last generated token never goes through the model, so it needs no room in the cache.
    cache_limit = cache.max_tokens(None if request.send else config.max_batch_tokens) + 1
    for needed, limit, what, flag in (
        (least, config.max_model_len, "the maximum context length is", "--max-model-len"),
        (1 if request.send else least, cache_limit, "the cache can hold", "--cache-size"),
    ):
        if length + needed > limit:
            raise RefusedError(
                "prompt" if length >= limit else "max_tokens",
                f"{what} {limit} tokens, but the request needs {length + needed} ({length} in the "
                f"prompt and {needed} to generate): shorten it, or raise {flag}",
            )

    for name, tokens in (
        ("prompt", request.prompt),
        ("stop_token_ids", request.stop_tokens),
        ("logit_bias", [token for token, _ in request.sampling.logit_bias]),
    ):
        if tokens and not 0 <= min(tokens) <= max(tokens) < config.vocab_size:
            raise RefusedError(name, f"{name} has a token id outside 0..{config.vocab_size - 1}")
    if (request.prompt_logprobs or 0) > config.vocab_size:
        raise RefusedError("prompt_logprobs", f"the model has only {config.vocab_size} tokens")
    if request.min_tokens and len(request.stop_tokens) == config.vocab_size:
        raise RefusedError("min_tokens", "min_tokens cannot be met when every token is a stop")
    return request.max_tokens or min(config.max_model_len, cache_limit) - length
