"""What a chat template can take and what it writes, found by trying it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat import formats
from kvtide.text.chat.conversation import Call, assistant_message, tool_message
from kvtide.text.chat.derive import CALLS, TEXT, THOUGHT, TOOLS, common_end, common_start, derive_calls, derive_thought
from kvtide.text.chat.formats import GENERIC, HARMONY, HARMONY_CALLS, TAG, CallFormat, ThoughtFormat
from kvtide.text.template import Message
from kvtide.text.tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
PLAIN_ROLES = ("user", "assistant", "user")  # a template that fails on these is too unusual to be helped
_QUESTION = {"role": "user", "content": "Hi"}
_TOOLS = [tool.for_template() for tool in TOOLS]
_RESULT = "Mud"


class ReplyStyle(NamedTuple):
    """How a template wants a reply of the assistant's."""

    reasoning_key: str = "reasoning_content"  # "content" means a part of the content, as for Mistral
    has_text_arguments: bool = False
    calls_need_no_content: bool = False

    def apply(self, message: Message) -> Message:
        styled, calls = dict(message), message.get("tool_calls")
        if (reasoning := message.get("reasoning_content")) and self.reasoning_key == "content":
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
            styled["content"] = parts
        elif reasoning:
            styled[self.reasoning_key] = reasoning
        if calls and self.has_text_arguments:
            texts = (json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls)
            styled["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": text}}
                for call, text in zip(calls, texts, strict=True)
            ]
        if calls and self.calls_need_no_content:
            styled["content"] = None
        return styled


class Traits:
    """Each is found when it is first asked for. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = "".join(one.source for one in (tokenizer.template, tokenizer.tool_template) if one)

    @cached_property
    def thought_format(self) -> ThoughtFormat | None:
        """None if the template knows no reasoning."""
        if known := next((form for form in formats.THOUGHT_FORMATS if form.opener in self.source), None):
            return known
        style = ReplyStyle(self._reasoning_key)
        plain, reasoned = (self._ending_in(style.apply(assistant_message(TEXT, one))) for one in (None, THOUGHT))
        calling = self._round(CALLS[:1], style, THOUGHT, TEXT)
        calling = calling if THOUGHT in calling else self._round(CALLS[:1], style, THOUGHT)
        if form := derive_thought(self.render([_QUESTION], tools=_TOOLS), plain, reasoned, calling):
            return form
        return formats.THINK if formats.THINK.closer in self.source else None

    @cached_property
    def call_format(self) -> CallFormat:
        form = self._written[0]
        if not form and self.shows_tools and not self.has_unknown_calls:
            prompt = self.render([_QUESTION], tools=_TOOLS)
            asked = [form for words, form in formats.ASKED_FOR.items() if words in prompt]
            known = [form for form in formats.ASKED_FOR.values() if form.opener in self._tokenizer.added_ids]
            form = next(iter(asked + known), None)
        if not form:
            return GENERIC
        if form.parameters and formats.CDATA[0] in self.source:
            form = replace(form, parameters=replace(form.parameters, fence=formats.CDATA))
        texts = "\n".join(form.texts)
        markup = (token for token in self._tokenizer.added_ids if token.strip() and not token[0].isalnum())
        return replace(form, tokens=frozenset(token for token in markup if token in texts))

    @cached_property
    def style(self) -> ReplyStyle:
        return self._written[1]._replace(reasoning_key=self._reasoning_key)

    @cached_property
    def shows_tools(self) -> bool:
        return str(TOOLS[0].description) in self.render([_QUESTION], tools=_TOOLS)

    @property
    def writes_calls(self) -> bool:
        return self._written[0] is not None

    @cached_property
    def has_unknown_calls(self) -> bool:
        """Whether it writes calls in a way that no format can describe."""
        return not self.writes_calls and CALLS[0].name in self._reply(ReplyStyle(), CALLS[:1])

    @cached_property
    def writes_results(self) -> bool:
        if self.call_format is GENERIC:
            return False
        text = self._round(CALLS[:1], self.style)
        return _RESULT in text if text or self.writes_calls else self.takes_stray_results

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return not self.writes_calls or CALLS[1].name in self._reply(self.style, CALLS)

    @cached_property
    def takes_long_ids(self) -> bool:
        return bool(self._round([CALLS[0]._replace(id="call_" + "0" * 24)], self.style))

    @cached_property
    def takes_botched_arguments(self) -> bool:
        return "{botched" in self._round([CALLS[0]._replace(arguments="{botched")], self.style)

    @cached_property
    def takes_text_beside_reasoning(self) -> bool:
        """In a reply with calls."""
        return bool(self._round(CALLS[:1], self.style, THOUGHT, TEXT))

    @cached_property
    def takes_unanswered_calls(self) -> bool:
        return self.keeps("user", after=self._exchange(CALLS[:1], self.style)[:-1])

    @cached_property
    def takes_stray_results(self) -> bool:
        return _RESULT in self.render([_QUESTION, tool_message(CALLS[0].id, _RESULT)], tools=_TOOLS)

    @cached_property
    def takes_system(self) -> bool:
        return self._takes("system", "user")

    @cached_property
    def takes_system_alone(self) -> bool:
        """That is how a system prompt is warmed. Some templates demand a question, or write it only within one."""
        return self.keeps("system") or not self.keeps("system", "user")

    @cached_property
    def takes_any_order(self) -> bool:
        """Of the system's and the user's messages."""
        if not self.keeps("user", "system", "assistant", "system", "user", "user"):
            return not self.keeps(*PLAIN_ROLES)
        exchange = self._exchange(CALLS[:1], self.style)
        is_written = self.writes_results and self._round(CALLS[:1], self.style)
        return not is_written or all(self.keeps(role, after=exchange) for role in ("system", "user"))

    @cached_property
    def takes_two_replies(self) -> bool:
        return self._takes("user", "assistant", "assistant", "user")

    @cached_property
    def takes_greeting(self) -> bool:
        return self._takes("assistant", "user") and (
            not self.takes_system or self._takes("system", "assistant", "user")
        )

    @cached_property
    def least_text(self) -> dict[str, str]:
        """By role: what stands for no text, since some templates refuse an empty message."""

        def takes(role: str, text: str) -> bool:
            turns = [{"role": one, "content": text if one == role else TEXT} for one in PLAIN_ROLES[:2]]
            return bool(self.render([*turns, _QUESTION]))

        return {role: next(filter(partial(takes, role), ("", " ", "...")), "") for role in PLAIN_ROLES[:2]}

    @cached_property
    def efforts(self) -> Sequence[str]:
        """The values of `reasoning_effort` that it takes."""
        if self.thought_format and self.thought_format.efforts:
            return self.thought_format.efforts
        return [effort for effort in EFFORTS if self.render([_QUESTION], reasoning_effort=effort)]

    @cached_property
    def thinking_switch(self) -> str:
        """The name of the variable that turns reasoning on."""
        for name in ("enable_thinking", "thinking"):
            if len({self.render([_QUESTION], **{name: value}) for value in (False, True)}) > 1:
                return name
        return "enable_thinking"

    def keeps(self, *roles: str, after: Sequence[Message] = ()) -> bool:
        """Whether the template writes messages of these roles, in their order."""
        marked = ({"role": role, "content": f"Mark {index}"} for index, role in enumerate(roles))
        text = self.render([*after, *marked], tools=_TOOLS if after else None)
        places = [text.find(f"Mark {index}") for index in range(len(roles))]
        return -1 not in places and places == sorted(places)

    def render(self, messages: Sequence[Message], opens_reply: bool = True, /, **variables: object) -> str:
        """Nothing, if the template refuses."""
        return self._try([*map(self.with_reasoning, messages)], opens_reply, variables)

    def with_reasoning(self, message: Message) -> Message:
        """Some templates refuse a reply that lacks the key."""
        is_due = message["role"] == "assistant" and self._demands_reasoning
        return {"reasoning_content": "", **message} if is_due else message

    @cached_property
    def _demands_reasoning(self) -> bool:
        replies = (assistant_message(TEXT, reasoning) for reasoning in (None, THOUGHT))
        without, with_it = (self._try([_QUESTION, reply, _QUESTION], True, {}) for reply in replies)
        return bool(with_it) and not without

    def _try(self, messages: Sequence[Message], opens_reply: bool, variables: Mapping[str, object]) -> str:
        try:
            return self._tokenizer.render_chat(messages, add_generation_prompt=opens_reply, template_kwargs=variables)
        except InvalidRequestError:
            return ""

    def _takes(self, *roles: str) -> bool:
        return self.keeps(*roles) or not self.keeps(*PLAIN_ROLES)

    @cached_property
    def _reasoning_key(self) -> str:
        keys = ("reasoning_content", "thinking", "reasoning", "content")
        for key in keys:
            text = self._round(CALLS[:1], ReplyStyle(key), THOUGHT)
            if THOUGHT in text and not re.search(f"[\"']{THOUGHT}", text):  # quoted, it is a list that was dumped
                return key
        return keys[0]

    @cached_property
    def _written(self) -> tuple[CallFormat | None, ReplyStyle]:
        if self.thought_format is HARMONY and "to=functions." in self._round(CALLS[:1], ReplyStyle()):
            return HARMONY_CALLS, ReplyStyle()
        tag = "<|python_tag|>"
        bare_opener = tag if tag in self._tokenizer.added_ids else ""
        plain = self.render([_QUESTION, assistant_message(TEXT), _QUESTION])
        for has_text, needs_no_content in product((False, True), repeat=2):
            style = ReplyStyle(has_text_arguments=has_text, calls_need_no_content=needs_no_content)
            if form := derive_calls(partial(self._reply, style), plain, bare_opener):
                return form, style
        return None, ReplyStyle()

    def _reply(self, style: ReplyStyle, calls: Sequence[Call]) -> str:
        """What the model itself writes of a reply of calls: it lies where a reply of text has its text."""
        replies = (assistant_message(TEXT), self._exchange(calls, style)[1])
        plain, text = map(self._ending_in, replies)
        opening, _, closing = plain.partition(TEXT)
        thought = self.thought_format or ThoughtFormat("", "")
        opening, closing = opening.removesuffix(thought.answer_head), closing.removeprefix(thought.answer_tail)
        text = text.removeprefix(common_start(opening, text)).rstrip()
        if (end := common_end(closing.rstrip(), text)).strip():
            text = text.removesuffix(end)
        elif closing.strip():  # another token ends a reply of calls
            text = re.sub(rf"(?:{TAG.pattern})\Z", "", text)
        if thought.bridge:  # an empty answer may come first
            return text.removeprefix(thought.answer_head + thought.ending)
        if thought.closer:
            text = text.rpartition(thought.closer)[2]
        eos = self._tokenizer.named_tokens.get("eos_token")
        return (text.partition(eos)[0] if eos else text).strip()

    def _ending_in(self, reply: Message) -> str:
        return self.render([_QUESTION, reply], False, tools=_TOOLS)

    def _exchange(self, calls: Sequence[Call], style: ReplyStyle, reasoning: str = "", text: str = "") -> list[Message]:
        results = (tool_message(call.id, _RESULT) | {"name": call.name} for call in calls)
        return [_QUESTION, style.apply(assistant_message(text, reasoning, calls)), *results]

    def _round(self, calls: Sequence[Call], style: ReplyStyle, reasoning: str = "", text: str = "") -> str:
        return self.render(self._exchange(calls, style, reasoning, text), tools=_TOOLS)
