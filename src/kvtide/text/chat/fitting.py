"""Conversations rewritten to fit a template. One that the template takes stays as it is.

A rewritten message depends only on itself and its neighbours, so a conversation that grows keeps its prefix.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from kvtide.text.chat.conversation import assistant_message, tool_message
from kvtide.text.chat.formats import GENERIC, CallFormat
from kvtide.text.chat.traits import Traits
from kvtide.text.chat.values import branches, properties
from kvtide.text.template import Message

_MAX_DEPTH = 16  # of the schemas that are completed
_TOOL_PROMPT = """You have these functions, each described by a JSON schema:
<tools>
{tools}
</tools>

When a function can give what the user asks for, do not guess: call it, by replying with exactly this and nothing else:
{example}"""
_GENERIC_ENDING = "\nWrite one such block for each call. The results will come within <tool_response></tool_response>."


def fit(messages: list[Message], traits: Traits, is_unfinished: bool) -> list[Message]:
    """With `is_unfinished`, the model goes on writing the last message."""
    if any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
        messages = _with_known_calls(messages, traits)
    messages = _with_known_replies(_with_known_roles(messages, traits), traits)
    finished = messages[: len(messages) - is_unfinished]
    return [*(_styled(message, traits) for message in finished), *messages[len(finished) :]]


def with_tools_as_text(messages: list[Message], tools: Sequence[Mapping[str, Any]], form: CallFormat) -> list[Message]:
    if not messages:
        return messages
    prompt = _TOOL_PROMPT.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=form.write([("function_name", {"argument_name": "value"})]) + _GENERIC_ENDING * (form is GENERIC),
    )
    system, *rest = messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
    return [_joined(system, [prompt], "\n\n"), *rest]


def completed(tool: Mapping[str, Any]) -> dict[str, Any]:
    """With what templates take for granted: descriptions, and one type for each value."""
    function = tool["function"]
    root = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}

    def complete(given: object, depth: int) -> dict[str, Any]:
        schema = dict(given) if isinstance(given, Mapping) else {}
        if not isinstance(schema.get("type"), str):
            types = (branch.get("type") for branch in branches(schema, root))
            schema["type"] = next((one for one in types if one not in (None, "null")), "string")
        if depth and properties(schema):
            named = properties(schema).items()
            schema["properties"] = {name: {"description": "", **complete(one, depth - 1)} for name, one in named}
        if schema["type"] == "object" and depth < _MAX_DEPTH:
            schema.setdefault("additionalProperties", True)
        if depth and schema["type"] == "array":
            schema["items"] = complete(schema.get("items"), depth - 1)
        return schema

    parts = {"description": function.get("description", ""), "parameters": complete(root, _MAX_DEPTH)}
    return {**tool, "function": {"name": function["name"], **parts}}


def _with_known_calls(messages: list[Message], traits: Traits) -> list[Message]:
    fitted: list[Message] = []
    rounds = _rounds(messages)
    for number, (message, results) in enumerate(rounds, 1):
        calls = message.get("tool_calls") if message else None
        results = _in_order_of(calls or (), results)
        if message and calls and traits.writes_calls:
            if not results and number < len(rounds) and not traits.takes_unanswered_calls:
                results = [tool_message(call["id"], "") for call in calls]
            fitted += _native_round(message, results, traits)
            continue
        if message:
            fitted.append(_with_calls_as_text(message, traits.call_format) if calls else message)
        if results and traits.writes_results and (calls or traits.takes_stray_results):
            fitted += _named(results, calls or ())
        elif results:
            fitted.append(_results_as_text(results))
    return [*map(_with_short_ids, fitted)] if traits.writes_calls and not traits.takes_long_ids else fitted


def _rounds(messages: Iterable[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Each message, with the results that follow it."""
    rounds: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message["role"] == "tool":
            rounds[-1][1].append(message)
        else:
            rounds.append((message, []))
    return rounds


def _in_order_of(calls: Sequence[Mapping[str, Any]], results: list[Message]) -> list[Message]:
    """Many templates drop the ids, so only its place says which call a result answers. A stray one keeps its place."""
    places = {call["id"]: at for at, call in enumerate(calls)}
    if len(places) < len(calls):  # ids that repeat tell nothing
        return results
    answers = (result for result in results if result.get("tool_call_id") in places)
    ordered = iter(sorted(answers, key=lambda result: places[result["tool_call_id"]]))
    return [next(ordered) if result.get("tool_call_id") in places else result for result in results]


def _native_round(message: Message, results: list[Message], traits: Traits) -> Iterator[Message]:
    calls = [_with_known_arguments(call, traits) for call in message["tool_calls"]]
    results = _named(results, calls) if traits.writes_results or not results else [_results_as_text(results)]
    if len(calls) == 1 or traits.takes_parallel_calls:
        yield from ({**message, "tool_calls": calls}, *results)
        return
    answers: dict[object, list[Message]] = {}
    for result in results:
        answers.setdefault(result.get("tool_call_id"), []).append(result)
    for call in calls:  # each with its result, which such a template takes to be for the latest call
        yield from ({**message, "tool_calls": [call]}, *answers.pop(call["id"], ()))
        message = assistant_message("")
    for rest in answers.values():
        yield from rest


def _with_known_arguments(call: Mapping[str, Any], traits: Traits) -> Mapping[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, Mapping) or traits.takes_botched_arguments:
        return call
    return {**call, "function": {**call["function"], "arguments": {"arguments": arguments}}}


def _named(results: Iterable[Message], calls: Iterable[Mapping[str, Any]]) -> list[Message]:
    names = {call["id"]: {"name": call["function"]["name"]} for call in calls}
    return [{**names.get(result.get("tool_call_id"), {}), **result} for result in results]


def _with_calls_as_text(message: Message, form: CallFormat) -> Message:
    text = form.write((call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"])
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return _joined(rest, [text], "\n" if "\n" in form.before else "")


def _results_as_text(results: Iterable[Message]) -> Message:
    texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return {"role": "user", "content": "\n".join(texts)}


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def shorten(call_id: str) -> str:
        is_short = len(call_id) == 9 and call_id.isalnum()
        return call_id if is_short else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": shorten(call["id"])} for call in calls]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": shorten(message.get("tool_call_id", ""))}
    return message


def _with_known_roles(messages: list[Message], traits: Traits) -> list[Message]:
    """A system message stays where it is: moved to the front, each new one would change the whole prompt."""
    if messages and all(message["role"] == "system" for message in messages) and not traits.takes_system_alone:
        messages = [*messages, {"role": "user", "content": ""}]
    roles = [message["role"] for message in messages]
    if roles[:1] == ["system"] and not traits.takes_system:
        roles[0] = "user"
    elif len(roles) < 2 or traits.takes_any_order:
        return messages
    fitted: list[tuple[Message, list[str]]] = []  # each with the texts that join it
    for role, message in zip(roles, messages, strict=True):
        if not fitted or role not in ("system", "user"):
            fitted.append(({**message, "role": role}, []))
        elif fitted[-1][0]["role"] in (role, "user", "tool"):
            fitted[-1][1].append(message["content"])
        else:
            fitted.append(({**message, "role": "user"}, []))
    return [_joined(message, texts, "\n\n") for message, texts in fitted]


def _with_known_replies(messages: list[Message], traits: Traits) -> list[Message]:
    """A greeting gets an empty question before it, and replies in a row become one."""
    fitted: list[Message] = []
    start = next((at for at, message in enumerate(messages) if message["role"] != "system"), 0)
    if messages and messages[start]["role"] == "assistant" and not traits.takes_greeting:
        messages = [*messages[:start], {"role": "user", "content": traits.least_text["user"]}, *messages[start:]]
    for role, group in groupby(messages, lambda message: message["role"]):
        run = [*group]
        if role != "assistant" or len(run) == 1 or traits.takes_two_replies:
            fitted += run
            continue
        start = 0
        for end, message in enumerate(run, 1):  # calls end a reply
            if message.get("tool_calls") or end == len(run):
                fitted.append(_merged(run[start:end]))
                start = end
    return fitted


def _merged(replies: Sequence[Message]) -> Message:
    texts = {
        key: "\n\n".join(filter(None, (reply.get(key) for reply in replies)))
        for key in ("content", "reasoning_content")
    }
    return {**replies[-1], **{key: text for key, text in texts.items() if text}}


def _styled(message: Message, traits: Traits) -> Message:
    if message["role"] != "assistant":
        return message
    text, reasoning, calls = (message.get(key) for key in ("content", "reasoning_content", "tool_calls"))
    if not (text or calls):
        message = {**message, "content": traits.least_text["assistant"]}
    elif text and reasoning and calls and not traits.takes_text_beside_reasoning:
        message = {**message, "content": "", "reasoning_content": f"{reasoning}\n\n{text}"}
    return traits.with_reasoning(traits.style.apply(message) if reasoning or calls else message)


def _joined(message: Message, texts: Iterable[str], separator: str) -> Message:
    return {**message, "content": separator.join(filter(None, (message["content"], *texts)))}
