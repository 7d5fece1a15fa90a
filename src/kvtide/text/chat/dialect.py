"""What a model's chat template can take, found by trying it, and conversations rewritten to fit.

A rewritten message depends only on itself and its neighbours, so a conversation that grows keeps its prefix.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat import formats
from kvtide.text.chat.conversation import Call, Chat, Tool, assistant_message, tool_message
from kvtide.text.chat.formats import GENERIC, GRANITE, LLAMA3, THINK, THOUGHT_FORMATS, CallFormat, ThoughtFormat
from kvtide.text.chat.parser import Expectation, Thinking
from kvtide.text.quoting import Quoter
from kvtide.text.template import Message
from kvtide.text.tokenizer import Tokenizer

_BILLING_LINE = "x-anthropic-billing-header:"  # coding agents begin with it, and change it in every request
_TOOL_PROMPT = """You have these functions, each described by a JSON schema:
<tools>
{tools}
</tools>

When a function can give what the user asks for, do not guess: call it, by replying with exactly this and nothing else:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>
Write one such block for each call. The results will come within <tool_response></tool_response>."""
_PLAIN_ROLES = ("user", "assistant", "user")  # a template that fails on these is too unusual to be helped
_UNKNOWN = "KVTIDE_UNKNOWN_MESSAGE"
_LEAD = Tool(
    "take_sounding",
    "Drops the lead",
    {"type": "object", "properties": {"depth": {"type": "integer", "description": "In feet"}}},
)
_SOUNDING = (
    {"role": "user", "content": "Hi"},
    assistant_message("", calls=[Call("a1b2c3d4e", _LEAD.name, {"depth": 7})]),
    tool_message("a1b2c3d4e", "Mud") | {"name": _LEAD.name},
)


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def call_format(self) -> CallFormat:
        text = self._try(_SOUNDING, tools=[_LEAD.for_template()])
        return formats.recognize(text, _LEAD.name, "depth") if str(_LEAD.description) in text else GENERIC

    @cached_property
    def thought_format(self) -> ThoughtFormat | None:
        """None if the template knows no reasoning."""
        source = self._tokenizer.template.source if self._tokenizer.template else ""
        return next((form for form in THOUGHT_FORMATS if form.opener in source), None)

    def render(self, chat: Chat) -> str:
        """For `Tokenizer.encode_rendered`: the control tokens that the conversation quotes are marked in it."""
        quote = self._quoters["tool"].quote
        messages = [*map(self._quoted, _without_billing_line(chat.messages))]
        # A model that sees tools will call them, unless the token with which it would begin can be banned.
        tools = [tool.for_template() for tool in chat.tools] if chat.callable_tools or self.banned_tokens(chat) else []
        tools, variables = quote(tools), {name: quote(value) for name, value in chat.variables.items()}
        if tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            if self.call_format is GENERIC:
                messages = _with_tools_as_text(messages, tools)
            else:
                messages = [*self._with_native_calls(messages)]
                variables["tools"] = tools or None
        return self._tokenizer.render_chat(
            self._with_known_roles(messages),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            template_kwargs=variables,
        )

    def render_sequel(self, chat: Chat, reply: Message) -> str:
        """How the next prompt will begin, if the client sends this reply back with results or with a new question."""
        results = [tool_message(call["id"], _UNKNOWN) for call in reply.get("tool_calls", ())]
        # Some agents add a note of the user's to all results, and some templates drop the reasoning before any such.
        has_note = not results or [message["role"] for message in chat.messages[-2:]] == ["tool", "user"]
        messages = [*chat.messages, reply, *results, *[{"role": "user", "content": _UNKNOWN}] * has_note]
        return self.render(replace(chat, messages=messages)).partition(_UNKNOWN)[0]

    def banned_tokens(self, chat: Chat) -> list[int]:
        if not chat.tools or chat.callable_tools or self.call_format.is_bare:
            return []
        opener = self._tokenizer.added_ids.get(self.call_format.opener)
        return [] if opener is None else [opener]

    def expect(self, chat: Chat, prompt: str) -> Expectation:
        ending, thought = prompt[-64:].rstrip(), self.thought_format or THINK
        thinking: Thinking = "maybe"
        if chat.continue_final_message or ending.endswith(thought.closer):
            thinking = "never"
        elif ending.endswith(thought.opener) and self.thought_format:
            thinking = "begun"
        names = frozenset(tool.name for tool in chat.callable_tools)
        calls = self.call_format if names else None
        return Expectation(thinking=thinking, thought=thought, calls=calls, names=names, parallel=chat.choice.parallel)

    def _quoted(self, message: Message) -> Message:
        role, quoters = message["role"], self._quoters
        quoted = {
            name: quoters.get(role if name == "content" else "", quoters["tool"]).quote(message[name])
            for name in message
        }
        return quoted | {"role": role} if role in quoters else quoted

    @cached_property
    def _quoters(self) -> dict[str, Quoter]:
        """By role. Control tokens are the special ones, and any other that the template puts around a plain turn.

        Markup such as <tool_call> or <think> may be an ordinary added token, which clients that prompt for it write
        themselves. It is kept out of what comes from tools.
        """
        tokenizer = self._tokenizer
        markup = [token for token in tokenizer.added_ids if token.strip() and not token.strip()[0].isalnum()]
        turns = [{"role": role, "content": "Hi"} for role in ("system", *_PLAIN_ROLES)]
        plain = self._try(turns) + self._try(turns[1:])
        sources = "".join(template.source for template in (tokenizer.template, tokenizer.tool_template) if template)
        thinking = THINK.markers
        controls = {*tokenizer.special_ids, *({token for token in markup if token in plain} - thinking)}
        of_people = Quoter(controls)
        return {
            "system": of_people,
            "user": of_people,
            "assistant": Quoter(controls - thinking),  # templates look for these in a reply that comes back
            "tool": Quoter(controls | {token for token in markup if token in sources}),
        }

    def _with_native_calls(self, messages: Iterable[Message]) -> Iterator[Message]:
        names: dict[object, str] = {}
        for message in messages:
            calls = message.get("tool_calls", ())
            names.update({call["id"]: call["function"]["name"] for call in calls})
            if message["role"] == "tool" and message.get("tool_call_id") in names:
                message = {"name": names[message["tool_call_id"]], **message}
            if self.call_format.name == "mistral":
                message = _with_short_ids(message)
            if self.call_format is GRANITE and calls:
                written = GRANITE.between.join(_json(call["function"]) for call in calls)
                message = _joined(message, [GRANITE.before, written, GRANITE.after], "")
            if self.call_format is LLAMA3 and len(calls) > 1:  # its template takes one call a message
                yield from ({**message, "tool_calls": [call]} for call in calls)
            else:
                yield message

    def _with_known_roles(self, messages: list[Message]) -> list[Message]:
        """A system message stays where it is: moved to the front, each new one would change the whole prompt."""
        if messages and not self._takes_system_alone and all(message["role"] == "system" for message in messages):
            messages = [*messages, {"role": "user", "content": ""}]
        roles = [message["role"] for message in messages]
        if roles[:1] == ["system"] and not self._takes_system:
            roles[0] = "user"
        elif len(roles) < 2 or self._takes_any_order:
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

    @cached_property
    def _takes_system(self) -> bool:
        return self._keeps("system", "user") or not self._keeps(*_PLAIN_ROLES)

    @cached_property
    def _takes_system_alone(self) -> bool:
        """That is how a system prompt is warmed. Some templates demand a question, or write it only within one."""
        return self._keeps("system") or not self._keeps("system", "user")

    @cached_property
    def _takes_any_order(self) -> bool:
        if not self._keeps("user", "system", "assistant", "system", "user", "user"):
            return not self._keeps(*_PLAIN_ROLES)
        return self.call_format is GENERIC or all(self._keeps(role, after=_SOUNDING) for role in ("system", "user"))

    def _keeps(self, *roles: str, after: Sequence[Message] = ()) -> bool:
        """Whether the template writes messages of these roles, in their order."""
        text = self._try([*after, *({"role": role, "content": f"Mark {index}"} for index, role in enumerate(roles))])
        places = [text.find(f"Mark {index}") for index in range(len(roles))]
        return -1 not in places and places == sorted(places)

    def _try(self, messages: Sequence[Message], **variables: object) -> str:
        try:
            return self._tokenizer.render_chat(messages, template_kwargs=variables)
        except InvalidRequestError:
            return ""


def _without_billing_line(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message["role"] != "system" or not message["content"].startswith(_BILLING_LINE):
            yield message
        elif rest := message["content"].partition("\n")[2].lstrip("\n"):
            yield {**message, "content": rest}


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


def _with_tools_as_text(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    rewritten: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in run:
            calls = [GENERIC.before + _json(call["function"]) + GENERIC.after for call in message.get("tool_calls", ())]
            rewritten.append(_joined({name: message[name] for name in message if name != "tool_calls"}, calls, "\n"))
    if tools and rewritten:
        system = rewritten.pop(0) if rewritten[0]["role"] == "system" else {"role": "system", "content": ""}
        prompt = _TOOL_PROMPT.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        rewritten.insert(0, _joined(system, [prompt], "\n\n"))
    return rewritten


def _joined(message: Message, texts: Iterable[str], separator: str) -> Message:
    return {**message, "content": separator.join(filter(None, (message["content"], *texts)))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
