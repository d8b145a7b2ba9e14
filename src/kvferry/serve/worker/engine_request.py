"""Translates the fields of an HTTP request into the engine's `Request`."""

from msgspec.structs import astuple

from kvferry.cache import Priority
from kvferry.engine import Order, Prefix, Request, SamplingParams
from kvferry.engine.constraints import Constraint
from kvferry.serve.api import ApiError, ChatRequest, CompletionRequest

_DEFAULT_COMPLETION_TOKENS = 16


def engine_request(
    body: CompletionRequest | ChatRequest,
    prompt: list[int],
    eos_tokens: frozenset[int],
    constraint: Constraint | None,
) -> Request:
    """Build the request for one prompt. `eos_tokens` are the model's end-of-text tokens."""
    params, send = body.kv_transfer_params, None
    if params.do_remote_decode:
        send = Order.GENERATION_FIRST if params.generation_first else Order.CONTEXT_FIRST
    default = None if isinstance(body, ChatRequest) else _DEFAULT_COMPLETION_TOKENS
    max_tokens = body.max_completion_tokens or body.max_tokens or default
    if body.only_scores:
        max_tokens = 1  # The engine must sample a token to end a request. The reply omits it.
    wanted = [body.prompt_logprobs, body.num_logprobs if body.echo else None]
    eos = frozenset() if body.ignore_eos else eos_tokens
    is_labelled = params.is_labelled and params.ticket is None
    return Request(
        prompt=prompt,
        max_tokens=max_tokens,
        # Proxies ask prefill for one token, whatever else the request says.
        min_tokens=0 if send and max_tokens == 1 else body.min_tokens,
        n=body.n,
        sampling=_sampling(body),
        stop_tokens=eos.union(body.stop_token_ids),
        constraint=None if send else constraint,
        prompt_logprobs=max((each for each in wanted if each is not None), default=None),
        salt=body.cache_salt,
        priorities=_priorities(body),
        send=send,
        ticket=params.ticket,
        prefix=Prefix(*astuple(params.prefix)) if params.prefix else None,
        label=params.label if is_labelled else None,
        source=params.source if is_labelled and not send else None,
    )


def _sampling(body: CompletionRequest | ChatRequest) -> SamplingParams:
    return SamplingParams(
        temperature=body.temperature,
        top_k=body.top_k if body.top_k > 0 else None,
        top_p=body.top_p,
        min_p=body.min_p,
        seed=body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=tuple(body.logit_bias.items()),
        logprobs=body.num_logprobs,
    )


def _priorities(body: CompletionRequest | ChatRequest) -> tuple[Priority, ...]:
    try:
        return tuple(Priority(*astuple(each)) for each in body.cache_priorities)
    except ValueError as error:
        raise ApiError(400, f"cache_priorities: {error}", param="cache_priorities") from None
