"""Validates a request, tokenizes its prompts and builds its constraint, ahead of the engine.

For a large request this work runs on a thread, so that it does not block the event loop.
"""

from dataclasses import dataclass

from kvferry.engine import Request
from kvferry.serve.api import (
    ApiError,
    Body,
    ChatRequest,
    CompletionRequest,
    off_loop,
    parse,
    split_prompts,
)
from kvferry.serve.api.body import QUICK_BYTES, QUICK_TEXT_BYTES
from kvferry.serve.api.requests import is_prompt_list, unpack_tokens
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.answer_format import AnswerFormat
from kvferry.serve.worker.detokenizer import Detokenizer, decoding_context, incomplete_suffix
from kvferry.serve.worker.engine_request import engine_request
from kvferry.serve.worker.grammars import Grammar
from kvferry.serve.worker.tokenizer import Tokenizer
from kvferry.serve.worker.worker import Worker

_Request = CompletionRequest | ChatRequest


@dataclass(slots=True)
class Prompt:
    tokens: list[int]
    context: list[int]
    """The prompt's last tokens, which the detokenizer needs to decode the first generated ones."""
    echo: str = ""
    offsets: list[int] | None = None
    """Where each token begins in `echo`. Set only if the request asks for logprobs too."""
    repeats_incomplete_suffix: bool = False
    """Whether the echo lacks a last, incomplete character, which the answer's text then has."""


@dataclass(slots=True)
class Prepared:
    body: _Request
    prompts: list[Prompt]
    answer_format: AnswerFormat | None
    """How to parse the answers of a chat request. None for a completion request."""
    request: Request
    """The engine's request for the first prompt. Those of other prompts differ only in tokens."""


async def prepare(worker: Worker, fields: Body, kind: type[_Request]) -> Prepared:
    """Raises an `ApiError` if the request is invalid, or if this worker cannot serve it."""
    parts, size_bytes = worker.parts, fields.size_bytes
    body = await off_loop(size_bytes, lambda: parse(fields, kind))
    worker.require_model(body.model)
    _check_transfer_params(body, worker.config)

    def process_text() -> tuple[list[Prompt], AnswerFormat | None, Grammar | None, list[list[int]]]:
        prompts = _prompts(body, parts.tokenizer)
        answer_format = None
        if isinstance(body, ChatRequest):
            answer_format = parts.answer_formats.of(body, prompts[0].tokens)
        grammar = parts.constraints.grammar(body, answer_format)
        return prompts, answer_format, grammar, parts.constraints.bad_words(body)

    quick_bytes = QUICK_BYTES if _only_reads_token_ids(body) else QUICK_TEXT_BYTES
    prompts, answer_format, grammar, bad_words = await off_loop(
        size_bytes, process_text, quick_bytes
    )
    lent = body.kv_transfer_params.prefix
    if lent and lent.num_tokens >= len(prompts[0].tokens):
        message = "a lent prefix must be shorter than the prompt"
        raise ApiError(400, message, param="kv_transfer_params")
    constraint = await parts.constraints.build(body, grammar, bad_words)
    request = engine_request(body, prompts[0].tokens, parts.eos_tokens, constraint)
    return Prepared(body, prompts, answer_format, request)


def _check_transfer_params(body: _Request, config: WorkerConfig) -> None:
    """Refuse what is well typed, but makes no sense together or on this worker."""
    params = body.kv_transfer_params
    if params.do_remote_decode and (config.role == "decode" or body.stream):
        message = "do_remote_decode needs a prefill worker, and stream=false"
        raise ApiError(400, message, param="kv_transfer_params")
    if params.names_kv and (config.role == "prefill" or params.do_remote_decode):
        raise ApiError(400, "a prefill worker takes no ticket", param="kv_transfer_params")
    if params.prefix and params.names_kv:
        message = "give a ticket for the whole prompt or a lent prefix, not both"
        raise ApiError(400, message, param="kv_transfer_params")
    is_list = isinstance(body, CompletionRequest) and is_prompt_list(body.prompt)
    if is_list and (params.prefix or params.packed_prompt is not None):
        message = "prefix and packed_prompt are for one prompt, not a list"
        raise ApiError(400, message, param="kv_transfer_params")


def _only_reads_token_ids(body: _Request) -> bool:
    """Whether the request needs no tokenizer or grammar, and so is quick to prepare."""
    if body.echo or body.bad_words or body.structured_outputs or body.schema is not None:
        return False
    if isinstance(body, ChatRequest):
        policy = body.tool_policy
        is_simple = not (body.continue_final_message or policy.is_required or policy.is_strict)
        return is_simple and body.kv_transfer_params.packed_prompt is not None
    if body.kv_transfer_params.packed_prompt is not None:
        return True
    return bool(body.prompt) and isinstance(body.prompt[0], int)


def _prompts(body: _Request, tokenizer: Tokenizer) -> list[Prompt]:
    if body.stops:
        tokenizer.require("stop")
    packed = body.kv_transfer_params.packed_prompt
    known = None if packed is None else unpack_tokens(packed, "kv_transfer_params")
    if isinstance(body, ChatRequest):
        tokens = known or tokenizer.encode_chat(body)
        # An answer is usually decoded without its prompt, which drops SentencePiece's leading
        # space. A continued message needs that space, and a regex or a grammar may demand it.
        before = tokens if body.continue_final_message or body.structured_outputs else []
        return [Prompt(tokens, decoding_context(before, tokenizer, body.skip_special_tokens))]
    sent = split_prompts(body.prompt, body.n) if body.echo or not known else [known]
    if len(sent) > 1 and body.kv_transfer_params.names_kv:
        raise ApiError(400, "a ticket is for one prompt, not a list", param="kv_transfer_params")
    return [_completion_prompt(each, known, body, tokenizer) for each in sent]


def _completion_prompt(
    sent: str | list[int], known: list[int] | None, body: CompletionRequest, tokenizer: Tokenizer
) -> Prompt:
    is_text = isinstance(sent, str)
    tokens = known or (
        tokenizer.encode(sent, body.add_special_tokens) if isinstance(sent, str) else sent
    )
    prompt = Prompt(tokens, decoding_context(tokens, tokenizer, body.skip_special_tokens))
    if not body.echo or body.kv_transfer_params.do_remote_decode:
        return prompt
    if len(tokens) > tokenizer.max_tokens:
        # The engine will refuse a prompt this long, so do not spend time on its echo.
        return prompt
    hidden = tokenizer.hidden_tokens(body.skip_special_tokens)
    if isinstance(sent, str):
        prompt.echo = sent
        if body.logprobs is not None:
            prompt.offsets = tokenizer.offsets(sent, body.add_special_tokens)
    else:
        text = tokenizer.decode_known([token for token in tokens if token not in hidden])
        prompt.echo = text.removesuffix(incomplete_suffix(text, prompt.context, tokenizer))
    prompt.repeats_incomplete_suffix = not is_text
    if body.logprobs is not None and len(prompt.offsets or ()) != len(tokens):
        prompt.offsets = _decoded_offsets(tokens, Detokenizer(tokenizer, hidden, []))
    return prompt


def _decoded_offsets(tokens: list[int], detokenizer: Detokenizer) -> list[int]:
    offsets, length = [], 0
    for token in tokens:
        offsets.append(length)
        length += len(detokenizer.push(token))
    return offsets
