"""The routes `/tokenize` and `/detokenize`, in vLLM's shapes."""

from aiohttp import web
from msgspec import Struct
from msgspec.json import encode

from kvferry.serve.api import ApiError, ChatRequest, off_loop, parse, read_json
from kvferry.serve.api.body import QUICK_TEXT_BYTES
from kvferry.serve.api.requests import DetokenizeRequest, TokenizeRequest
from kvferry.serve.worker.worker import Worker


class _Options(Struct, frozen=True):
    return_token_strs: bool = False


async def tokenize(worker: Worker, request: web.Request) -> web.Response:
    parts, fields = worker.parts, await read_json(request)

    def answer() -> bytes:
        options = parse(fields, _Options)
        if fields.get("messages") is not None:
            chat = parse(fields, ChatRequest)
            worker.require_model(chat.model)
            tokens = parts.tokenizer.encode_chat(chat)
        else:
            text = parse(fields, TokenizeRequest)
            worker.require_model(text.model)
            tokens = parts.tokenizer.encode(text.prompt, text.add_special_tokens)
        strings = parts.tokenizer.token_strings(tokens) if options.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": parts.max_model_len}
        return encode(sizes | {"tokens": tokens, "token_strs": strings})

    data = await off_loop(fields.size_bytes, answer, QUICK_TEXT_BYTES)
    return web.Response(body=data, content_type="application/json")


async def detokenize(worker: Worker, request: web.Request) -> web.Response:
    parts, fields = worker.parts, await read_json(request)

    def answer() -> bytes:
        body = parse(fields, DetokenizeRequest)
        worker.require_model(body.model)
        if len(body.tokens) > (most := 2 * parts.max_model_len):
            message = f"at most {most} tokens, twice the maximum context length, can be decoded"
            raise ApiError(400, message, param="tokens")
        return encode({"prompt": parts.tokenizer.decode(body.tokens)})

    data = await off_loop(fields.size_bytes, answer, QUICK_TEXT_BYTES)
    return web.Response(body=data, content_type="application/json")
