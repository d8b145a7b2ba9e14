"""The limit on open files. Every connection, from a client or to a worker, takes one."""

import contextlib
import resource

from aiohttp import web
from prometheus_client import Counter

from kvferry.serve.api.errors import ApiError

_MOST_FILES = 2**20


def raise_file_limit() -> None:
    """Most systems start a process at 1,024 files, and let it ask for many more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def max_clients() -> int:
    """A quarter of the files is kept for health checks, calls to peers, and telling clients no."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (_MOST_FILES if soft == resource.RLIM_INFINITY else soft) * 3 // 4


def require_spare_files(request: web.Request, refusals: Counter) -> None:
    """A new file gets the lowest free number, so its number says how many others were open."""
    connection = request.get_extra_info("socket")
    if connection is not None and connection.fileno() >= (limit := max_clients()):
        refusals.inc()
        raise ApiError(
            429,
            f"the server has {limit} connections and files open, and may serve no more: retry "
            "later, or raise its hard limit of open files (ulimit -Hn)",
            code="too_many_connections",
        )
