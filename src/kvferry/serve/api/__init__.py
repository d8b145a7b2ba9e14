"""The HTTP code that the worker and the router share. Nothing here imports torch."""

from kvferry.serve.api.app import (
    authorization_of,
    json_response,
    make_app,
    require_bearer,
    send_events,
    send_json,
)
from kvferry.serve.api.body import Body, off_loop, read_json
from kvferry.serve.api.error_formats import MESSAGES, RESPONSES
from kvferry.serve.api.errors import ApiError
from kvferry.serve.api.events import DONE, event, parse_events
from kvferry.serve.api.request_log import RequestLog
from kvferry.serve.api.requests import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    KVTransferParams,
    parse,
    split_prompts,
)
from kvferry.serve.api.rounds import Rounds
from kvferry.serve.api.server import listen, serving, until_stopped, url_of
from kvferry.serve.api.status import Handoffs, IndexSlots, Pages, Status, WorkerStatus

__all__ = [
    "DONE",
    "MESSAGES",
    "RESPONSES",
    "ApiError",
    "Body",
    "ChatRequest",
    "CompletionRequest",
    "GenerationRequest",
    "Handoffs",
    "IndexSlots",
    "KVTransferParams",
    "Pages",
    "RequestLog",
    "Rounds",
    "Status",
    "WorkerStatus",
    "authorization_of",
    "event",
    "json_response",
    "listen",
    "make_app",
    "off_loop",
    "parse",
    "parse_events",
    "read_json",
    "require_bearer",
    "send_events",
    "send_json",
    "serving",
    "split_prompts",
    "until_stopped",
    "url_of",
]
