"""How an error is written for each family of routes, as a reply and at the end of a stream."""

from typing import Any

from kvferry.serve.api.errors import ApiError
from kvferry.serve.api.events import DONE, event, parse_events

MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(path: str, error: ApiError) -> dict[str, Any]:
    """Anthropic's shape under /v1/messages, and OpenAI's everywhere else."""
    if not path.startswith(MESSAGES) or error.is_verbatim:
        return error.body()
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    detail = {"type": _ANTHROPIC_TYPES.get(error.status, other), "message": str(error)}
    return {"type": "error", "error": detail}


def error_events(path: str, error: ApiError, last_events: bytes) -> bytes:
    """The events that end a failed stream. `last_events` are the latest that were sent."""
    body = error_body(path, error)
    if path.startswith(RESPONSES):
        numbers = [-1, *(one.get("sequence_number", -1) for one in parse_events(last_events))]
        # The API defines these flat fields, but OpenAI's client raises only for a nested `error`.
        body |= {"type": "error", "message": str(error), "code": error.code, "param": error.param}
        body["sequence_number"] = numbers[-1] + 1
    elif not path.startswith(MESSAGES):
        return event(body) + DONE
    return b"event: error\n" + event(body)
