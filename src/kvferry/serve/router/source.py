"""Where a prefill worker keeps its KV, so that decode can be told ahead.

A kvferry worker says so in its status, and a vLLM server in its replies.
"""

from typing import Any

_Params = dict[str, Any]

_NIXL_FIELDS = (
    "transfer_mode",
    "remote_engine_id",
    "remote_host",
    "remote_port",
    "tp_size",
    "pp_size",
    "dcp_size",
)


class Source:
    """One life of a prefill worker. Its place is known while all its replies have named one."""

    def __init__(self) -> None:
        self._place: _Params | None = None
        self._has_moved = False

    def learn(self, params: _Params | None) -> None:
        """Replies that disagree come from several engines behind one URL."""
        if params:
            place = _place(params)
            self._has_moved |= self._place not in (None, place)
            self._place = place

    def params_for(self, label: str) -> _Params | None:
        """What lets a decode worker wait for the KV of the prefill request with this label."""
        if self._has_moved or not self._place:
            return None
        name = "label" if "source" in self._place else "remote_request_id"
        return self._place | {"do_remote_prefill": True, name: label}


def confirms(issued: _Params | None, foretold: _Params) -> bool:
    """Whether prefill has put the KV where decode was told to wait for it."""
    return issued is not None and _place(issued) == _place(foretold)


def _place(params: _Params) -> _Params:
    """kvferry's tickets can be foretold, and so can those of NixlConnector in its push mode."""
    if "source" in params:
        return {name: params.get(name) for name in ("source", "handoff_protocol")}
    if params.get("transfer_mode") == "push":
        return {name: params[name] for name in _NIXL_FIELDS if name in params}
    return {}
