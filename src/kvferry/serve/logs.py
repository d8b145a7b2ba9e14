"""The log format. Each line names its process, as several may share one terminal."""

import logging
import os
import sys
from contextvars import ContextVar

REQUEST_ID: ContextVar[str] = ContextVar("request_id")
"""The id of the request that the running task works for."""


def configure_logging(process_name: str) -> None:
    """Send kvferry's log to standard error, from the level in KVFERRY_LOG_LEVEL (default: info)."""
    erase_spinner = "\r\x1b[K" if sys.stderr.isatty() else ""
    handler = logging.StreamHandler()
    handler.addFilter(_name_the_request)
    opening = f"{erase_spinner}%(asctime)s {process_name}[%(process)d] %(levelname)s"
    logging.basicConfig(
        format=opening + " %(request)s%(message)s", datefmt="%H:%M:%S", handlers=[handler]
    )
    level = os.environ.get("KVFERRY_LOG_LEVEL", "info").upper()
    logging.getLogger("kvferry").setLevel(logging.getLevelNamesMapping().get(level, logging.INFO))


def _name_the_request(record: logging.LogRecord) -> bool:
    """Add a request id to the record: the one in its `extra`, or else the running task's."""
    request_id = getattr(record, "request_id", None) or REQUEST_ID.get(None)
    record.request = f"[{request_id}] " if request_id else ""
    return True
