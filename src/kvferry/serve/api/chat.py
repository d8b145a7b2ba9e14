"""The parts of a chat request: its messages, its tools, and its choice among them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvferry.serve.api.errors import ApiError

# A function's name is written between quotes in calls and grammars, so it must need no escaping.
_Name = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]


class TextPart(Struct, frozen=True):
    type: str
    text: str | None = None

    def __post_init__(self) -> None:
        if self.type != "text":
            raise ValueError(f"only text is supported, not a part of type {self.type[:40]!r}")
        if self.text is None:
            raise ValueError("a part of type 'text' needs the field `text`")


class CalledFunction(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastToolCall(Struct, frozen=True):
    function: CalledFunction


class Message(Struct, frozen=True):
    """The fields that are checked. The chat template gets all that the client sent."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastToolCall] | None = None
    function_call: None = None
    audio: None = None


class Function(Struct, frozen=True):
    name: _Name
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, frozen=True):
    function: Function
    type: Literal["function"] = "function"


class NamedTool(Struct, frozen=True, tag_field="type", tag="function"):
    function: Function


class _Allowed(Struct, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedTools(Struct, frozen=True, tag_field="type", tag="allowed_tools"):
    allowed_tools: _Allowed


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


class ToolPolicy(Struct, frozen=True):
    """Which functions an answer may call, and whether it has to."""

    functions: list[Function] = []
    is_required: bool = False
    is_single_call: bool = False
    is_strict: bool = False
    """Whether even an optional call must follow the schema of one of these functions."""

    @classmethod
    def of(cls, tools: list[Tool], choice: ToolChoice, is_parallel: bool) -> "ToolPolicy":
        by_name = {tool.function.name: tool.function for tool in tools}
        if len(by_name) < len(tools):
            raise ApiError(400, "two of the tools have the same name", param="tools")
        if isinstance(choice, NamedTool):
            mode, names, is_parallel = "required", [choice.function.name], False
        elif isinstance(choice, AllowedTools):
            allowed = choice.allowed_tools
            mode, names = allowed.mode, [tool.function.name for tool in allowed.tools]
        else:
            mode, names = choice, [] if choice == "none" else list(by_name)
        if missing := [name for name in names if name not in by_name]:
            message = f"tool_choice names {missing[0]!r}, which is not among the tools"
            raise ApiError(400, message, param="tool_choice")
        if mode == "required" and not names:
            message = "tool_choice requires a call, but there is no tool to call"
            raise ApiError(400, message, param="tool_choice")
        functions = [by_name[name] for name in dict.fromkeys(names)]
        is_strict = 0 < len(functions) < len(tools) or any(each.strict for each in functions)
        return cls(functions, mode == "required", not is_parallel, is_strict)
