"""The routes `/tokenize` and `/detokenize`, in vLLM's shapes."""

from aiohttp import web
from msgspec import Struct
from msgspec.json import encode

from kvferry.serve.api import ApiError, ChatRequest, off_loop, parse, read_json
from kvferry.serve.api.requests import DetokenizeRequest, TokenizeRequest
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.worker import Worker

QUICK_TEXT_BYTES = 2048
"""Text of this size is tokenized in about a millisecond."""


class _Options(Struct, frozen=True):
    return_token_strs: bool = False


def check_model(model: str | None, config: WorkerConfig) -> None:
    if model and model not in (config.name, config.model):
        message = f"this server has {config.name!r}, and no model {model!r}"
        raise ApiError(404, message, param="model", code="model_not_found")


async def tokenize(worker: Worker, request: web.Request) -> web.Response:
    parts, fields = worker.parts, await read_json(request)

    def answer() -> bytes:
        options = parse(fields, _Options)
        if fields.get("messages") is not None:
            chat = parse(fields, ChatRequest)
            check_model(chat.model, worker.config)
            tokens = parts.tokenizer.encode_chat(chat)
        else:
            text = parse(fields, TokenizeRequest)
            check_model(text.model, worker.config)
            tokens = parts.tokenizer.encode(text.prompt, text.add_special_tokens)
        pieces = parts.tokenizer.pieces(tokens) if options.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": parts.max_model_len}
        return encode(sizes | {"tokens": tokens, "token_strs": pieces})

    data = await off_loop(fields.size_bytes, answer, QUICK_TEXT_BYTES)
    return web.Response(body=data, content_type="application/json")


async def detokenize(worker: Worker, request: web.Request) -> web.Response:
    parts, fields = worker.parts, await read_json(request)

    def answer() -> bytes:
        body = parse(fields, DetokenizeRequest)
        check_model(body.model, worker.config)
        if len(body.tokens) > (most := 2 * parts.max_model_len):
            message = f"at most {most} tokens, twice the maximum context length, can be decoded"
            raise ApiError(400, message, param="tokens")
        return encode({"prompt": parts.tokenizer.decode(body.tokens)})

    data = await off_loop(fields.size_bytes, answer, QUICK_TEXT_BYTES)
    return web.Response(body=data, content_type="application/json")
