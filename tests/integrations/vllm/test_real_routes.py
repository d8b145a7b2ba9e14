"""The official OpenAI and Anthropic clients, through the router, to a real vLLM pair."""

import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest

from kvferry.bench.serve_systems import free_port
from tests.integrations.vllm.servers import MODEL, Server, needs_vllm, on_the_cpu
from tests.remote import eventually

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")

pytestmark = [*needs_vllm, on_the_cpu]

KEY = "secret"
SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Dover", "Calais"]}},
    "required": ["port"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    flags = ("--api-key", KEY, "--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
            # A named tool's arguments are then the whole output, even if it is one token long.
            patch.setenv("VLLM_ENFORCE_STRICT_TOOL_CALLING", "0")
            prefill, decode = (
                stack.enter_context(Server.vllm(logs / role, MODEL, *flags, core=core, role=role))
                for core, role in enumerate(("kv_producer", "kv_consumer"))
            )
        port, workers = free_port(), ("--prefill", prefill.ready().url, "--decode", decode.url)
        command = (sys.executable, "-m", "kvferry", "router", "--port", str(port), "--api-key", KEY)
        decode.ready()
        router = stack.enter_context(Server(logs / "router", port, (*command, *workers))).ready()
        options = {"api_key": KEY, "max_retries": 0}
        yield SimpleNamespace(
            prefill=prefill,
            decode=decode,
            router=router,
            responses=openai.OpenAI(base_url=f"{router.url}/v1", **options).responses,
            messages=anthropic.Anthropic(base_url=router.url, **options).messages,
            # The prefill server also answers alone. vLLM itself does not read `x-api-key`.
            lone_responses=openai.OpenAI(base_url=f"{prefill.url}/v1", **options).responses,
            lone_messages=anthropic.Anthropic(base_url=prefill.url, auth_token=KEY).messages,
        )


@pytest.fixture(autouse=True)
def _no_block_stays_held(fleet):
    yield
    eventually(lambda: not fleet.decode.holds_blocks() and not fleet.prefill.holds_blocks())


@pytest.fixture
def question(request):
    """Each test has a prompt of its own, so that decode has none of it cached."""
    return f"{request.node.name}. {'The ferry left the quay at dawn. ' * 20}When did it leave?"


@pytest.fixture
def response(question):
    return {"model": "model", "input": question, "max_output_tokens": 8, "temperature": 0}


@pytest.fixture
def message(question):
    request = {"model": "model", "system": "Be brief.", "max_tokens": 8}
    request["messages"] = [{"role": "user", "content": question}]
    return request | {"extra_body": {"temperature": 0}}


@contextmanager
def handed_off(fleet):
    """Decode must receive all of `prompt.num_tokens` but the last, which it runs itself."""
    before, prompt = fleet.decode.num_received(), SimpleNamespace()
    yield prompt
    eventually(lambda: fleet.decode.num_received() > before)
    assert fleet.decode.num_received() - before == prompt.num_tokens - 1


def test_a_response_comes_from_kv_that_moved(fleet, response):
    with handed_off(fleet) as prompt:
        reply = fleet.responses.create(**response)
        prompt.num_tokens = reply.usage.input_tokens
    assert reply.output_text == fleet.lone_responses.create(**response).output_text != ""
    with pytest.raises(openai.NotFoundError):
        fleet.lone_responses.retrieve(reply.id)


def test_a_streamed_response_comes_from_kv_that_moved(fleet, response):
    with handed_off(fleet) as prompt:
        events = list(fleet.responses.create(**response, stream=True))
        prompt.num_tokens = events[-1].response.usage.input_tokens
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == fleet.lone_responses.create(**response).output_text != ""


def test_a_stored_response_is_retrieved_and_continued(fleet, response):
    first = fleet.responses.create(**response)
    assert fleet.responses.retrieve(first.id).output_text == first.output_text
    second = fleet.responses.create(**response | {"input": "Why?"}, previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.total_tokens
    with pytest.raises(openai.NotFoundError, match="no decode worker has"):
        fleet.responses.create(**response, previous_response_id="resp_unknown")


def test_a_background_response_is_handed_off_and_polled(fleet, response):
    with handed_off(fleet) as prompt:
        queued = fleet.responses.create(**response, background=True)
        assert queued.status == "queued"
        prompt.num_tokens = eventually(
            lambda: fleet.responses.retrieve(queued.id).usage
        ).input_tokens
    text = fleet.responses.retrieve(queued.id).output_text
    assert text == fleet.lone_responses.create(**response).output_text != ""


def test_a_background_stream_is_resumed(fleet, response):
    with fleet.responses.create(**response, background=True, stream=True) as stream:
        created = next(stream)
    rest = list(fleet.responses.retrieve(created.response.id, stream=True, starting_after=0))
    assert [event.sequence_number for event in rest] == list(range(1, len(rest) + 1))
    assert rest[-1].response.output_text


def test_a_background_response_is_cancelled(fleet, response):
    endless = response | {"max_output_tokens": 1500, "extra_body": {"ignore_eos": True}}
    queued = fleet.responses.create(**endless, background=True)
    assert fleet.responses.cancel(queued.id).status == "cancelled"


def test_a_message_comes_from_kv_that_moved_and_its_tokens_are_counted(fleet, message):
    prompt_fields = {field: message[field] for field in ("model", "system", "messages")}
    with handed_off(fleet) as prompt:
        reply = fleet.messages.create(**message)
        prompt.num_tokens = fleet.messages.count_tokens(**prompt_fields).input_tokens
    assert reply.content[0].text == fleet.lone_messages.create(**message).content[0].text != ""


def test_a_streamed_message_comes_from_kv_that_moved(fleet, message):
    prompt_fields = {field: message[field] for field in ("model", "system", "messages")}
    with handed_off(fleet) as prompt, fleet.messages.stream(**message) as stream:
        text = stream.get_final_text()
        prompt.num_tokens = fleet.messages.count_tokens(**prompt_fields).input_tokens
    assert text == fleet.lone_messages.create(**message).content[0].text != ""


def test_a_message_that_must_call_a_named_tool_is_handed_off(fleet, message):
    tools = {"tools": [{"name": "tides", "input_schema": SCHEMA}], "max_tokens": 100}
    before = fleet.decode.num_received()
    reply = fleet.messages.create(**message | tools, tool_choice={"type": "tool", "name": "tides"})
    assert reply.content[-1].input["port"] in ("Dover", "Calais")
    eventually(lambda: fleet.decode.num_received() > before)


def test_a_response_that_must_call_a_named_tool_is_handed_off(fleet, response):
    tool = {"type": "function", "name": "tides"}
    tools = {"tools": [tool | {"parameters": SCHEMA}], "max_output_tokens": 100}
    with handed_off(fleet) as prompt:
        reply = fleet.responses.create(**response | tools, tool_choice=tool)
        prompt.num_tokens = reply.usage.input_tokens
    assert reply.output[-1].name == "tides"


def test_errors_reach_each_client_as_its_own(fleet, response, message):
    with pytest.raises(openai.NotFoundError, match="other"):
        fleet.responses.create(**response | {"model": "other"})
    with pytest.raises(anthropic.NotFoundError, match="other"):
        fleet.messages.create(**message | {"model": "other"})
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=fleet.router.url, api_key="wrong").messages.create(**message)


def test_text_is_tokenized_and_detokenized(fleet):
    with httpx.Client(base_url=fleet.router.url, headers={"x-api-key": KEY}) as client:
        tokens = client.post("/tokenize", json={"prompt": "High tide"}).json()["tokens"]
        assert client.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "High tide"
