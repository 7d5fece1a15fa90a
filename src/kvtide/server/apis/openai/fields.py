"""The fields that OpenAI's routes share."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from kvtide.server.apis.fields import Integer, Items, Name, SamplingFields, Schema, require
from kvtide.server.http.body import Fields
from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import ToolChoice


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Fields):
    schema_: Schema | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """Chats nest the schema in `json_schema`, and Responses do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "json_schema" and (self.json_schema or self).schema_ is None:
            raise ValueError("must have a schema, since its type is json_schema")
        return self

    def structures(self, field: str) -> Iterator[tuple[str, dict[str, Any]]]:
        schema = (self.json_schema or self).schema_
        if self.type != "text":
            yield field, {"json_object": True} if schema is None else {"json": schema}


class Named(Fields):
    name: Name


class ToolReference(Fields):
    """Chats nest the name in `function` or `custom`, and Responses do not."""

    function: Named | None = None
    custom: Named | None = None
    name: str | None = None

    @property
    def tool_name(self) -> str | None:
        return named.name if (named := self.function or self.custom) else self.name


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolReference] = Field(default_factory=list)


class ToolChoiceFields(ToolReference, AllowedTools):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, given: object) -> object:
        if isinstance(given, str) and given not in ("auto", "none", "required"):
            raise ValueError("must be 'auto', 'none', 'required' or an object that names a function")
        return {"type": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type in ("function", "custom") and not (self.function or self.custom):
            require(self, "name")
        return self

    def choice(self, parallel: bool) -> ToolChoice:
        match self.type:
            case "function" | "custom":
                return ToolChoice("required", [self.tool_name or ""], parallel=False)
            case "allowed_tools":
                allowed = self.allowed_tools or self
                return ToolChoice(allowed.mode, [tool.tool_name for tool in allowed.tools if tool.tool_name], parallel)
        return ToolChoice(self.type, None, parallel)


class ChoicesFields(SamplingFields):
    """Of the two routes that answer with `choices`."""

    n: Integer = 1
    logprob_token_ids: Items[Integer] | None = None
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None

    def asked_tokens(self, has_logprobs: bool) -> list[int] | None:
        if self.logprob_token_ids and not has_logprobs:
            raise InvalidRequestError("logprob_token_ids needs logprobs to be set too", "logprob_token_ids")
        return self.logprob_token_ids

    def structures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from super().structures()
        if self.response_format:
            yield from self.response_format.structures("response_format")
