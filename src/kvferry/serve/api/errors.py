"""Errors in OpenAI's shape."""

from typing import Any

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_MAX_MESSAGE_CHARS = 1000


class ApiError(Exception):
    """Raised anywhere in a route, this becomes the response."""

    is_verbatim = False
    """Whether the body came from another server, and so is passed on unchanged on every route."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        # A message may quote a value that the client sent.
        super().__init__(message[:_MAX_MESSAGE_CHARS])
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": _TYPES.get(self.status, kind),
                "param": self.param,
                "code": self.code,
            }
        }
