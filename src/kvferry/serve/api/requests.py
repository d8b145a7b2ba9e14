"""The bodies of completion and chat requests. Unknown fields are ignored; null is the default."""

import re
from array import array
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from kvferry.serve.api import limits
from kvferry.serve.api.chat import Message, Tool, ToolChoice, ToolPolicy
from kvferry.serve.api.errors import ApiError
from kvferry.serve.api.structured import ResponseFormat, StructuredOutputs
from kvferry.serve.api.unsupported import refuse_unsupported, unsupported

_T = TypeVar("_T", bound=Struct)

_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Length = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Logprobs = Annotated[int, Meta(ge=0, le=limits.MAX_LOGPROBS)]
_Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARS)]
_BadWord = Annotated[str, Meta(min_length=1, max_length=limits.MAX_BAD_WORD_CHARS)]
_Label = Annotated[str, Meta(max_length=limits.MAX_LABEL_CHARS)]
_SHORT = Meta(max_length=limits.MAX_TOKEN_LIST)


class LentPrefix(Struct, frozen=True):
    """The start of a prompt, which another worker has pinned in its cache under a ticket."""

    ticket: str
    num_tokens: _Length


class KVTransferParams(Struct, frozen=True, kw_only=True):
    """The fields of the proxy protocol. None is an address: the signed ticket names its source."""

    do_remote_decode: bool | None = None
    generation_first: bool | None = None
    label: _Label | None = None
    """Lets a router that never saw the reply decline the ticket in it."""
    source: str | None = None
    """The prefill worker's `source`. With `label`, it lets both workers derive the same ticket."""
    do_remote_prefill: bool | None = None
    ticket: str | None = None
    cached_tokens: _Count | None = None
    """The prefill worker's prefix hit, for `usage`."""
    prefix: LentPrefix | None = None
    packed_prompt: bytes | None = None
    """The prompt's token ids, as `pack_tokens` writes them, so that it is not tokenized again."""

    @property
    def is_labelled(self) -> bool:
        """Whether the ticket can be derived from `source` and `label`."""
        return self.source is not None and self.label is not None

    @property
    def names_kv(self) -> bool:
        """Whether the worker is to fetch the prompt's KV."""
        return self.ticket is not None or (self.is_labelled and not self.do_remote_decode)


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CachePriority(Struct, frozen=True, kw_only=True):
    """The pages of tokens [start, end) are evicted after those of a lower level."""

    start: _Count = 0
    end: _Count | None = None
    level: int
    """The cache's `Priority` checks that this is in range."""
    duration_s: float | None = None


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """What completions and chat have in common."""

    model: str | None = None
    request_id: _Label | None = None
    """Only the reply's `id` is made from it."""
    max_tokens: _Count | None = None
    max_completion_tokens: _Length | None = None
    min_tokens: _Count = 0
    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[_Count, Annotated[float, Meta(ge=-100, le=100)]], _SHORT] = {}
    allowed_token_ids: Annotated[list[_Count], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[_BadWord], _SHORT] = []
    response_format: ResponseFormat = ResponseFormat("text")
    structured_outputs: StructuredOutputs | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=limits.MAX_STOPS)] = []
    stop_token_ids: Annotated[list[_Count], _SHORT] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    prompt_logprobs: _Logprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: _Label | None = None
    cache_priorities: Annotated[list[CachePriority], _SHORT] = []
    kv_transfer_params: KVTransferParams = KVTransferParams()

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    @property
    def schema(self) -> str | dict[str, Any] | None:
        """The JSON schema that the answer must follow, if there is one."""
        structured = self.structured_outputs
        return structured.schema if structured else self.response_format.schema

    @property
    def only_scores(self) -> bool:
        """Whether the request asks only for the prompt's echo or logprobs, and for no new token."""
        return self.max_tokens == 0 and not self.max_completion_tokens

    def __post_init__(self) -> None:
        if self.structured_outputs and self.response_format.type != "text":
            message = "give response_format or structured_outputs, not both"
            raise ApiError(400, message, param="structured_outputs")
        if self.only_scores and not self.echo and self.prompt_logprobs is None:
            message = "max_tokens must be at least 1, unless echo or prompt_logprobs is set"
            raise ApiError(400, message, param="max_tokens")


class CompletionRequest(GenerationRequest, frozen=True, kw_only=True):
    prompt: str | list[Any]
    """Checked by `split_prompts`."""
    logprobs: _Logprobs | None = None
    add_special_tokens: bool = True

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs


class _Conversation(Struct, frozen=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]


class ChatRequest(GenerationRequest, frozen=True, kw_only=True, dict=True):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []
    """Messages and tools stay as sent: a chat template may print any key, in the client's order."""
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Meta(max_length=32)] | None = None
    include_reasoning: bool = True
    documents: list[dict[str, Any]] = []
    logprobs: bool = False
    top_logprobs: _Logprobs = 0
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @cached_property
    def tool_policy(self) -> ToolPolicy:
        """Reading this also checks the messages and the tools."""
        checked = parse({"messages": self.messages, "tools": self.tools}, _Conversation)
        return ToolPolicy.of(checked.tools, self.tool_choice, self.parallel_tool_calls)

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tool_policy.is_required and self.continue_final_message:
            message = "a call cannot be required of a message that is being continued"
            raise ApiError(400, message, param="tool_choice")
        if self.echo:
            raise unsupported("echo", "echo is supported only in completions")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true", param="top_logprobs")


class TokenizeRequest(Struct, frozen=True, kw_only=True):
    """The body of `/tokenize` for a text. For a conversation, the body is a `ChatRequest`."""

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(Struct, frozen=True, kw_only=True):
    model: str | None = None
    tokens: list[_Count]


class LendRequest(Struct, frozen=True):
    packed_prompt: bytes
    cache_salt: _Label | None = None


def pack_tokens(tokens: "array[int]") -> bytes:
    """Encode tokens as little-endian uint32. In JSON, base64 is far faster than numbers."""
    return np.asarray(tokens, "<u4").tobytes()


def unpack_tokens(data: bytes, param: str) -> list[int]:
    if not data or len(data) % 4:
        raise ApiError(400, "packed_prompt must hold token ids of four bytes each", param=param)
    tokens: list[int] = np.frombuffer(data, "<u4").tolist()
    return tokens


def parse(body: Mapping[str, Any], kind: type[_T]) -> _T:
    """Convert a body to a struct, or raise a 400 that names the field."""
    known = filter(kind.__struct_fields__.__contains__, body)
    given = {name: value for name in known if (value := body[name]) is not None}
    if issubclass(kind, GenerationRequest):
        refuse_unsupported(body, kind.__struct_fields__)
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)[^`]*`$|field `(\w+)`$", str(error))
        param = (named[1] or named[2]) if named else None
        raise ApiError(400, str(error).replace("`$.", "`"), param=param) from None


def is_prompt_list(prompt: object) -> bool:
    """Whether a `prompt` field is a list of prompts, as opposed to one text or its token ids."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


def split_prompts(prompt: object, n: int = 1) -> list[str | list[int]]:
    """The prompts in a `prompt` field, which is a text, token ids, or a list of either."""
    prompts: Any = prompt if is_prompt_list(prompt) else [prompt]
    if len(prompts) * n > limits.MAX_CHOICES:
        raise ApiError(
            400,
            f"{len(prompts)} prompts with n={n} exceed the limit of {limits.MAX_CHOICES} choices",
            param="prompt",
        )
    try:
        return msgspec.convert(prompts, list[str | list[int]])
    except msgspec.ValidationError:
        message = "prompt must be a text, token ids, or a list of either"
        raise ApiError(400, message, param="prompt") from None
