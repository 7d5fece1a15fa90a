"""How a model reads a conversation, and what to expect of its reply."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import Chat, tool_message
from kvtide.text.chat.fitting import completed, fit, with_tools_as_text
from kvtide.text.chat.formats import GENERIC, THINK, CallFormat, ThoughtFormat
from kvtide.text.chat.parser import Expectation, Thinking
from kvtide.text.chat.traits import EFFORTS, PLAIN_ROLES, Traits
from kvtide.text.quoting import Quoter
from kvtide.text.template import Message
from kvtide.text.tokenizer import Tokenizer

_BILLING_LINE = "x-anthropic-billing-header:"  # coding agents begin with it, and change it in every request
_UNKNOWN = "KVTIDE_UNKNOWN_MESSAGE"


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._traits = Traits(tokenizer)

    @property
    def call_format(self) -> CallFormat:
        return self._traits.call_format

    @property
    def thought_format(self) -> ThoughtFormat | None:
        """None if the template knows no reasoning."""
        return self._traits.thought_format

    @property
    def notice(self) -> str | None:
        """For the log, if the model is not told of tools as it was trained to be."""
        traits = self._traits
        if not self._tokenizer.template or self._shows_tools:
            return None
        if self.call_format is not GENERIC:
            return "the chat template writes tool calls but lists no tools, so a generic prompt lists them"
        cause = "has no tool call format that kvtide can read" if traits.shows_tools else "knows no tools"
        return f"the chat template {cause}, so requests with tools get a generic prompt; --chat-template sets another"

    def render(self, chat: Chat) -> str:
        """For `Tokenizer.encode_rendered`: the control tokens that the conversation quotes are marked in it."""
        quote = self._quoters["tool"].quote
        messages = [*map(self._quoted, _without_billing_line(chat.messages))]
        variables = self._variables({name: quote(value) for name, value in chat.variables.items()})
        # A model that sees tools will call them, unless the token with which it would begin can be banned.
        shown = chat.tools if chat.callable_tools or self.banned_tokens(chat) else ()
        tools = quote([tool.for_template() for tool in shown if tool.is_listed])
        if tools and not self._shows_tools:
            messages, tools = with_tools_as_text(messages, tools, self.call_format), []
        render = partial(
            self._tokenizer.render_chat,
            fit(messages, self._traits, chat.continue_final_message),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )
        if not tools:
            return render(template_kwargs=variables)
        try:
            return render(template_kwargs=variables | {"tools": tools})
        except InvalidRequestError:
            return render(template_kwargs=variables | {"tools": [*map(completed, tools)]})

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
        if chat.continue_final_message or (ending.endswith(thought.closer) and not thought.bridge):
            thinking = "never"
        elif ending.endswith(thought.opener) and self.thought_format:
            thinking = "begun"
        tools = {tool.name: tool.parameters or {} for tool in chat.callable_tools}
        calls = self.call_format if tools else None
        return Expectation(thinking=thinking, thought=thought, calls=calls, tools=tools, parallel=chat.choice.parallel)

    @property
    def _shows_tools(self) -> bool:
        return self._traits.shows_tools and self.call_format is not GENERIC

    def _variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """With the template's own name for the switch, and the nearest effort that it takes."""
        variables = dict(given)
        if "enable_thinking" in given:
            variables.setdefault(self._traits.thinking_switch, given["enable_thinking"])
        if (effort := given.get("reasoning_effort")) in EFFORTS:
            del variables["reasoning_effort"]
            if taken := self._traits.efforts:
                distance = {one: abs(EFFORTS.index(one) - EFFORTS.index(effort)) for one in reversed(taken)}
                variables["reasoning_effort"] = min(distance, key=distance.__getitem__)
        return variables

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
        turns = [{"role": role, "content": "Hi"} for role in ("system", *PLAIN_ROLES)]
        plain = self._traits.render(turns) + self._traits.render(turns[1:])
        sources = self._traits.source + "".join(self.call_format.texts)
        thinking = THINK.markers
        controls = {*tokenizer.special_ids, *({token for token in markup if token in plain} - thinking)}
        of_people = Quoter(controls)
        return {
            "system": of_people,
            "user": of_people,
            "assistant": Quoter(controls - thinking),  # templates look for these in a reply that comes back
            "tool": Quoter(controls | {token for token in markup if token in sources}),
        }


def _without_billing_line(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message["role"] != "system" or not message["content"].startswith(_BILLING_LINE):
            yield message
        elif rest := message["content"].partition("\n")[2].lstrip("\n"):
            yield {**message, "content": rest}
