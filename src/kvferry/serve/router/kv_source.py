"""Predicts a prefill worker's `kv_transfer_params`, so that decode can be called without waiting.

This is possible if the parameters consist of the source's location, which is the same for every
request, and a label that the router chooses. A kvferry worker gives its location in its status.
A vLLM server's is learned from its replies.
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


class KVSource:
    """Where one prefill worker's KV is fetched from. Make a new one when the worker restarts."""

    def __init__(self) -> None:
        self._location: _Params | None = None
        self._is_ambiguous = False

    def learn(self, params: _Params | None) -> None:
        """Note a reply's location. Two that differ mean that several engines share one URL."""
        if params:
            location = _location(params)
            self._is_ambiguous |= self._location not in (None, location)
            self._location = location

    def predict_params(self, label: str) -> _Params | None:
        """The parameters with which decode waits for the prefill request that has this label."""
        if self._is_ambiguous or not self._location:
            return None
        name = "label" if "source" in self._location else "remote_request_id"
        return self._location | {"do_remote_prefill": True, name: label}


def confirms(issued: _Params | None, predicted: _Params) -> bool:
    """Whether prefill has put the KV where decode was told to wait for it."""
    return issued is not None and _location(issued) == _location(predicted)


def _location(params: _Params) -> _Params:
    """Empty unless the parameters are kvferry's, or those of NixlConnector in its push mode."""
    if "source" in params:
        return {name: params.get(name) for name in ("source", "handoff_protocol")}
    if params.get("transfer_mode") == "push":
        return {name: params[name] for name in _NIXL_FIELDS if name in params}
    return {}
