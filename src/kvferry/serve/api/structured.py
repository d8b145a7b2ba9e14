"""The two ways to ask for structured output: OpenAI's, and vLLM's."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field


class _JsonSchema(Struct, frozen=True):
    schema_: dict[str, Any] | None = field(default=None, name="schema")


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.schema is None:
            raise ValueError("the type 'json_schema' needs `json_schema`, with a `schema` in it")

    @property
    def schema(self) -> dict[str, Any] | None:
        """None for plain text."""
        if self.type == "json_schema":
            return self.json_schema.schema_ if self.json_schema else None
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Struct, frozen=True, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    """JSON has no free whitespace anyway, unless there is a `whitespace_pattern`."""
    disable_additional_properties: bool | None = None
    structural_tag: None = None

    def __post_init__(self) -> None:
        forms = self.json, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(form is not None for form in forms) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        if self.disable_additional_properties:
            raise ValueError(
                "disable_additional_properties is not supported: write additionalProperties in "
                "the schema"
            )

    @property
    def schema(self) -> str | dict[str, Any] | None:
        return {"type": "object"} if self.json_object else self.json
