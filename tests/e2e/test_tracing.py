"""One request's id and spans across the router and two workers."""

import re
import signal
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.e2e.servers import eventually, greedy

grpc = pytest.importorskip("grpc")
otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
otlp_grpc = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc")

CLIENT_SPAN = "b7ad6b7169203331"
SECRET = "the password is marlinspike " * 4
ROUTE = "POST /v1/completions"


class Receiver:
    """Takes OTLP over HTTP and over gRPC."""

    def __init__(self):
        self.exports = exports = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                data = self.rfile.read(int(self.headers["content-length"]))
                exports.append(otlp.ExportTraceServiceRequest.FromString(data))
                self.send_response_only(200)
                self.end_headers()

        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.http.serve_forever).start()
        self.grpc = grpc.server(ThreadPoolExecutor(2))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self.grpc)
        self._ports = {"grpc": self.grpc.add_insecure_port("127.0.0.1:0")}
        self._ports["http/protobuf"] = self.http.server_port
        self.grpc.start()

    def Export(self, request, context):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    def variables(self, protocol="http/protobuf", delay_ms=20):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": str(delay_ms),
        }

    def spans(self, trace):
        """By service, and by name. A stage that happened twice gives its later span."""
        found = defaultdict(dict)
        for batch in (batch for each in list(self.exports) for batch in each.resource_spans):
            service = attributes(batch.resource)["service.name"]
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                if span.trace_id.hex() == trace:
                    found[service][span.name] = span
        return found

    def wait_for(self, trace, *services):
        eventually(
            lambda: all(ROUTE in self.spans(trace)[each] for each in services),
            what=lambda: {service: list(spans) for service, spans in self.spans(trace).items()},
        )
        return [self.spans(trace)[service] for service in services]


def attributes(thing):
    return {each.key: each.value.string_value or each.value.int_value for each in thing.attributes}


def headers(trace, request_id, flags="01"):
    return {"traceparent": f"00-{trace}-{CLIENT_SPAN}-{flags}", "x-request-id": request_id}


@pytest.fixture(scope="module")
def receiver():
    receiver = Receiver()
    yield receiver
    receiver.http.shutdown()
    receiver.http.server_close()
    receiver.grpc.stop(0)


@pytest.fixture(scope="module")
def fleet(shared_servers, receiver):
    prefill = shared_servers.worker("prefill", env=receiver.variables("grpc"))
    decode = shared_servers.worker("decode", env=receiver.variables())
    members = f"--prefill={prefill.url}", f"--decode={decode.url}", "--local-prefill-tokens", 0
    router = shared_servers.run("router", "--port", 0, *members, env=receiver.variables())
    return router.wait_ready(), prefill, decode


SERVICES = "kvferry-router", "kvferry-prefill", "kvferry-decode"


@pytest.mark.parametrize("stream", [False, True])
def test_one_request_is_one_trace_and_one_id_on_three_processes(fleet, receiver, stream):
    trace, request_id = f"{stream + 1:032x}", f"trip-%s-{stream}"
    body = greedy(SECRET, stream=stream, cache_salt=request_id + "marlinspike")
    reply = fleet[0].post(body, headers=headers(trace, request_id))
    assert reply.headers["x-request-id"] == request_id

    router, prefill, decode = receiver.wait_for(trace, *SERVICES)
    assert router[ROUTE].parent_span_id.hex() == CLIENT_SPAN
    assert {"tokenize", "queue", "first_byte"} <= router.keys()
    for spans, stages in ((prefill, ["prefill", "handoff"]), (decode, ["handoff", "decode"])):
        assert spans[ROUTE].parent_span_id == router[ROUTE].span_id
        ordered = [spans[name] for name in ("queue", *stages)]
        assert {span.parent_span_id for span in ordered} == {spans[ROUTE].span_id}
        times = [
            t for span in ordered for t in (span.start_time_unix_nano, span.end_time_unix_nano)
        ]
        assert times == sorted(times)
        assert attributes(spans[ROUTE])["kvferry.request_id"] == request_id
    assert attributes(decode[ROUTE])["kvferry.completion_tokens"] == 8
    for server in fleet:
        eventually(lambda server=server: f"[{request_id}] {ROUTE} 200 " in server.output)
        assert "marlinspike" not in server.output
    assert "marlinspike" not in str(receiver.exports)


def test_a_refusal_is_logged_without_its_message_and_an_odd_id_is_replaced(fleet, receiver):
    trace = "3" * 32
    reply = fleet[0].post(greedy("a", model=SECRET), headers=headers(trace, "has space"))
    assert "marlinspike" in reply.text
    request_id = reply.headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", request_id)
    [prefill] = receiver.wait_for(trace, "kvferry-prefill")
    assert attributes(prefill[ROUTE])["error.type"] == "model_not_found"
    for server in fleet[:2]:
        eventually(lambda server=server: f"[{request_id}] {ROUTE} 404 " in server.output)
    assert "marlinspike" not in fleet[0].output + fleet[1].output + str(receiver.exports)
    for path in ("/health", "/status", "/nothing", "/v1/models"):
        assert fleet[0].get(path).headers["x-request-id"]


def test_a_failed_hand_off_is_logged_under_its_request(fleet):
    _, prefill, decode = fleet
    asked = greedy(SECRET, kv_transfer_params={"do_remote_decode": True})
    params = prefill.post(asked, headers={"x-request-id": "lost"}).json()["kv_transfer_params"]
    prefill.admin("/handoffs/decline", {"ticket": params["ticket"]})
    eventually(lambda: "[lost] KV was not sent" in prefill.output)
    decode.post(greedy(SECRET, kv_transfer_params=params), headers={"x-request-id": "lost"})
    assert re.search(r"\[lost\] hand-off failed .* recomputing", decode.output)


def test_a_fetch_from_a_peer_has_a_span_and_an_unsampled_request_has_none(
    fleet, receiver, new_prompt
):
    prompt, router = new_prompt(100), fleet[0]
    first = router.post(greedy(prompt, 400), headers=headers("4" * 32, "first", flags="00"))
    history = prompt + first.json()["choices"][0]["token_ids"] + [1]
    router.wait_clean()
    router.post(greedy(history), headers=headers("5" * 32, "second"))
    spans, prefill, _ = receiver.wait_for("5" * 32, *SERVICES)
    assert "borrow" in spans
    assert "peer_fetch" in prefill
    assert not receiver.spans("4" * 32)


def test_a_fetch_from_the_store_has_a_span_which_is_sent_before_the_worker_exits(
    servers, receiver, new_prompt, tmp_path
):
    variables = receiver.variables(delay_ms=600_000) | {"OTEL_SERVICE_NAME": "mine"}
    worker = servers.worker("both", "--store", tmp_path / "store", env=variables)
    worker.tokens(prompt := new_prompt(600))
    eventually(lambda: worker.status().store["written_objects"])
    worker.wait_clean()
    worker.admin("/cache/clear", {})
    worker.post(greedy(prompt), headers=headers("6" * 32, "stored"))
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == 0
    assert {"queue", "store_fetch", "prefill", "decode"} <= receiver.spans("6" * 32)["mine"].keys()
