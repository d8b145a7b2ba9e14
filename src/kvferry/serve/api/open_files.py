"""The limit on open files. Every connection, from a client or to a worker, takes one."""

import contextlib
import resource

from aiohttp import web
from prometheus_client import Counter

from kvferry.serve.api.errors import ApiError

_MOST_FILES = 2**20


def raise_file_limit() -> None:
    """Raise the soft limit, which is 1,024 on most systems, to the hard limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def max_clients() -> int:
    """The most files that clients may use. The rest serve health checks, peers and refusals."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (_MOST_FILES if soft == resource.RLIM_INFINITY else soft) * 3 // 4


def require_spare_files(request: web.Request, refusals: Counter) -> None:
    """Raise a 429 if too many files are open.

    A new descriptor gets the lowest free number, so the connection's own shows how many were open.
    """
    connection = request.get_extra_info("socket")
    if connection is not None and connection.fileno() >= (limit := max_clients()):
        refusals.inc()
        raise ApiError(
            429,
            f"the server has {limit} connections and files open, and may serve no more: retry "
            "later, or raise its hard limit of open files (ulimit -Hn)",
            code="too_many_connections",
        )
