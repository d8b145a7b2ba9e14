"""OpenTelemetry spans, which the standard `OTEL_*` variables turn on. It needs the extra `tracing`.

Only a request's own span is open while it runs. The spans of its stages are made afterwards, from
recorded times, so that the scheduler's thread does no work for them.
"""

import logging
import os
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

logger = logging.getLogger(__name__)

TRACE_HEADERS = ("traceparent", "tracestate")

# A collector that does not answer must not keep the process from exiting.
_FLUSH_S = 3.0


class Tracing:
    """One process's spans. It leaves OpenTelemetry's global state alone."""

    def __init__(self, service: str) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self._api, self._propagate = trace, propagate
        resource = Resource.create({"service.name": service, "process.pid": os.getpid()})
        resource = resource.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("kvferry")

    @classmethod
    def from_environment(cls, service: str) -> "Tracing | None":
        """None unless the variables ask for traces. `service` is the default service name."""
        exporters = os.environ.get("OTEL_TRACES_EXPORTER") or (_setting("ENDPOINT") and "otlp")
        if exporters in ("", "none") or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
            return None
        try:
            if "otlp" not in exporters:
                raise ValueError(f"OTEL_TRACES_EXPORTER is {exporters!r}, and kvferry has 'otlp'")
            return cls(service)
        except ImportError:
            logger.warning("no traces are sent, as they need the extra: install kvferry[tracing]")
        except ValueError as error:
            logger.warning("no traces are sent: %s", error)
        return None

    def start(self, name: str, headers: Mapping[str, str]) -> "Span":
        parent = self._propagate.extract(headers)
        span = self._tracer.start_span(name, parent, self._api.SpanKind.SERVER)
        context, onward = self._api.set_span_in_context(span), dict[str, str]()
        self._propagate.inject(onward, context)
        return Span(self._tracer, span, context, onward)

    def close(self) -> None:
        """Send the spans that are waiting."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(_FLUSH_S)


class Span:
    """A request's span in this process. Sending `headers` makes another's spans its children."""

    def __init__(self, tracer: Any, span: Any, context: Any, headers: dict[str, str]) -> None:
        self.headers = headers
        self._tracer, self._span, self._context = tracer, span, context

    def end(
        self,
        request_id: str,
        status: int,
        error: str | None,
        facts: Mapping[str, int | str],
        stages: Iterable[tuple[str, float, float]],
        ended_s: float,
    ) -> None:
        """End the span, and add a child for each stage. Times come from `time.monotonic`."""
        from opentelemetry.trace import StatusCode

        if not self._span.is_recording():
            return
        epoch_ns = time.time_ns() - time.monotonic_ns()

        def to_ns(moment_s: float) -> int:
            return epoch_ns + int(moment_s * 1e9)

        shared = {"kvferry.request_id": request_id}
        for name, start_s, end_s in stages:
            child = self._tracer.start_span(
                name, self._context, attributes=shared, start_time=to_ns(start_s)
            )
            child.end(to_ns(end_s))
        self._span.set_attributes(shared | {f"kvferry.{name}": v for name, v in facts.items()})
        if status:
            self._span.set_attribute("http.response.status_code", status)
        if error:
            self._span.set_attribute("error.type", error)
            if not 400 <= status < 500:
                self._span.set_status(StatusCode.ERROR)
        self._span.end(to_ns(ended_s))


def _setting(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general


def _exporter() -> Any:
    protocol = _setting("PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter()
    raise ValueError(f"the OTLP protocol is {protocol!r}, but must be 'http/protobuf' or 'grpc'")
