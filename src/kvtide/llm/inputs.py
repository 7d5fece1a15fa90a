"""Checks what a program passes to the library."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypedDict

from kvtide.kv.table import CacheOptions
from kvtide.llm.progress import UseTqdm
from kvtide.runtime.intake import Options
from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import InvalidRequestError
from kvtide.support.keywords import Neutral
from kvtide.text.chat.conversation import Call, Chat, Tool, ToolChoice, assistant_message


class Keywords(TypedDict, total=False):
    use_tqdm: UseTqdm
    priority: int | list[int] | None
    cache_salt: str
    kv_cache: Mapping[str, Any] | None


class ChatKeywords(Keywords, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool


NEUTRAL: Neutral = {
    **dict.fromkeys(("lora_request", "prompt_adapter_request", "guided_options_request"), ()),
    **dict.fromkeys(("tokenization_kwargs", "mm_processor_kwargs"), ({},)),
}
NEUTRAL_IN_A_CHAT: Neutral = {**NEUTRAL, "chat_template": (), "chat_template_content_format": ...}


def as_batch(name: str, value: object, part: type) -> list[Any]:
    """One item or many, as a list of items. A lone item is text, or a sequence of `part`."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
        raise InvalidRequestError(f"{name} must be a list, not {type(value).__name__}", name)
    items = list(value)
    return [items] if items and isinstance(items[0], part) else items


def options_for(count: int, params: object, keywords: Keywords) -> list[Options]:
    each: Sequence[Any] = params if isinstance(params, Sequence) else [params] * count
    if len(each) != count or not all(isinstance(one, SamplingParams) for one in each):
        message = f"sampling_params must be a SamplingParams, or a list of {count}: one a prompt"
        raise InvalidRequestError(message, "sampling_params")
    priority, salt = keywords.get("priority"), keywords.get("cache_salt", "")
    priorities = priority if isinstance(priority, list) else [priority or 0] * count
    if len(priorities) != count:
        raise InvalidRequestError(f"priority must be an integer, or a list of {count}: one a prompt", "priority")
    kv_cache = _cache_options(keywords.get("kv_cache"))
    return [
        Options(params=one, priority=level, cache_salt=salt, kv_cache=kv_cache)
        for one, level in zip(each, priorities, strict=True)
    ]


def read_prompts(prompts: object) -> list[str | list[int]]:
    return [*map(_prompt, [prompts] if isinstance(prompts, Mapping) else as_batch("prompts", prompts, Integral))]


def _prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, Mapping) and prompt.keys() in ({"prompt"}, {"prompt_token_ids"}):  # as vLLM wraps them
        [prompt] = prompt.values()
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping):
        tokens = list(prompt)
        if all(isinstance(token, Integral) for token in tokens):
            return [int(token) for token in tokens]
    raise InvalidRequestError("each prompt must be text or a list of token ids", "prompts")


def read_chat(messages: object, keywords: ChatKeywords) -> Chat:
    is_list = isinstance(messages, Sequence) and all(isinstance(one, Mapping) and one.get("role") for one in messages)
    if not (is_list and messages and isinstance(messages, Sequence)):
        raise InvalidRequestError('messages must be a list such as [{"role": "user", "content": "Hi"}]', "messages")
    return Chat(
        [_message(index, message) for index, message in enumerate(messages)],
        [*map(_tool, keywords.get("tools") or ())],
        _tool_choice(keywords.get("tool_choice"), keywords.get("parallel_tool_calls", True)),
        keywords.get("chat_template_kwargs") or {},
        keywords.get("add_generation_prompt", True),
        keywords.get("continue_final_message", False),
    )


def _cache_options(given: Mapping[str, Any] | None) -> CacheOptions:
    try:
        return CacheOptions(**given or {})
    except TypeError:
        message = f"kv_cache must be a dict of exact, store, retention, budget and read_budget, not {given!r}"
        raise InvalidRequestError(message, "kv_cache") from None


def _message(index: int, given: Mapping[str, Any]) -> dict[str, Any]:
    message = {name: value for name, value in given.items() if value is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    calls = [_call(index, call) for call in message.pop("tool_calls", ())]
    text = message.get("content", "" if calls else None)
    if isinstance(text, list | tuple):
        text = message["content"] = "\n".join(_part_text(index, part) for part in text)
    # Many templates would print another value as Python writes it, and skip a misspelt key.
    if not isinstance(text, str):
        raise InvalidRequestError(
            f"messages[{index}] must have a string as its content, or a list of text parts", "messages"
        )
    return message | assistant_message(text, calls=calls) if calls else message


def _part_text(index: int, given: Any) -> str:
    match given:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    example = '{"type": "text", "text": "Hi"}'
    raise InvalidRequestError(
        f"kvtide reads only text: each part of messages[{index}] must be like {example}", "messages"
    )


def _call(index: int, given: Any) -> Call:
    match given:
        case {"function": {"name": str(name), **function}, **call}:
            if isinstance(arguments := function.get("arguments") or {}, str | Mapping):
                return Call(str(call.get("id", "")), name, arguments)
    example = '{"id": "a", "function": {"name": "add", "arguments": {}}}'
    raise InvalidRequestError(f"each of messages[{index}].tool_calls must be like {example}", "messages")


def _tool(given: Any) -> Tool:
    match given:
        case {"function": {"name": str(name), **rest}} | {"name": str(name), **rest}:
            schema = rest.get("parameters", rest.get("input_schema"))
            description = rest.get("description")
            if name and isinstance(schema, Mapping | None) and isinstance(description, str | None):
                return Tool(name, description, schema, bool(rest.get("strict")))
    example = '{"type": "function", "function": {"name": "add", "description": "...", "parameters": SCHEMA}}'
    raise InvalidRequestError(f"each of tools must be like {example}", "tools")


def _tool_choice(given: Any, parallel: bool) -> ToolChoice:
    match given:
        case None:
            return ToolChoice(parallel=parallel)
        case "auto" | "none" | "required":
            return ToolChoice(given, None, parallel)
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return ToolChoice("required", [name], parallel=False)
    raise InvalidRequestError('tool_choice must be "auto", "none", "required" or {"name": NAME}', "tool_choice")
