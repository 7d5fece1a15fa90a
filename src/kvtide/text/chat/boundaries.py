"""Where a prompt's messages begin and end: the places from which a later prompt is likely to go on.

The tokens that the template writes between messages are learned once, from small conversations, and then looked up in
each prompt. So a long history is not rendered again, and it does not matter who applied the template.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import Call, Chat, Tool, assistant_message, tool_message
from kvtide.text.chat.dialect import Dialect
from kvtide.text.template import Message
from kvtide.text.tokenizer import Tokenizer

# Their ends differ in kind, so a token of the template's that can merge with a message is not common to all.
_TEXTS = ("Tide", "\n7.", " (")
_TOOLS = [Tool(name, "Sounds", {"type": "object", "properties": {}}) for name in "fg"]


class Boundaries(NamedTuple):
    """Each is a number of tokens, or 0 if the prompt does not show it. Where in doubt, it is early."""

    system: int  # the system prompt and the tools
    message: int  # all before the last message's text
    turn: int  # all before the reply's text, as the next prompt will have it
    question: int  # likewise for the first reply to the last question, if the template rewrites those that follow it


class BoundaryFinder:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, dialect: Dialect) -> None:
        self._tokenizer, self._dialect = tokenizer, dialect
        self._controls = {token for text, token in tokenizer.added_ids.items() if text.strip()}
        exchanges = [[_user(text), assistant_message(text)] for text in _TEXTS]
        self._user_opener = self._common_end(self._before_text(earlier, _user("")) for earlier in ([], *exchanges))
        calls = [Call("1", "f", {"a": "b"}), Call("2", "g", {})]
        rounds = [[_user("Hi"), assistant_message("", "Hm", [call]), tool_message(call.id, "Mud")] for call in calls]
        self._result_opener = self._common_end(self._before_text(one[:-1], one[-1], _TOOLS) for one in rounds)
        # Some templates open a new reply otherwise than an old one. Only what both have will be there next time.
        self._reply_opener = self._common_end(
            _common_start(self._encode(Chat(messages)) for messages in _with_sequels([_user(text)])) for text in _TEXTS
        )
        if not self._keeps([{"role": "system", "content": "Be brief"}, _user("Hi")]):
            self._reply_opener = []  # it moves the system prompt or the tools to each new question
        self._rewrites_replies = not self._keeps(rounds[0])

    def find(self, prompt: list[int], chat: Chat | None = None) -> Boundaries:
        """`chat` is what the prompt was rendered from, if that is known."""
        users, results, replies = (
            [*_ends(prompt, opener)] for opener in (self._user_opener, self._result_opener, self._reply_opener)
        )
        message = max([0, *users[-1:], *results[-1:]])
        turn = next((end for end in replies[-1:] if end > message), 0)
        question = 0
        if self._rewrites_replies:  # a result may come in a message of the user's
            asked = max(set(users) - {end - self._result_indent for end in results}, default=message)
            question = next((end for end in replies if asked < end < message), 0)
        system = self._system(prompt, chat) if chat else users[0] if users else 0
        return Boundaries(system, message, turn, question)

    def end_of_text(self, prompt: list[int]) -> int:
        """All that stays if the last message is made longer. 0 if the prompt does not show it."""
        turn = self.find(prompt).turn
        return max(0, turn - len(self._reply_opener) - 1)  # its last token might merge with what is added

    @property
    def _result_indent(self) -> int:
        return len(self._result_opener) - next(_ends(self._result_opener, self._user_opener), 0)

    def _system(self, prompt: list[int], chat: Chat) -> int:
        """By rendering, since a template may put the system text into the first question, with no token to show it."""
        lead = [*takewhile(lambda message: message["role"] == "system", chat.messages)]
        if not (lead or chat.tools):
            return 0
        other = replace(chat, messages=[*lead, _user("\N{WATER WAVE}")], continue_final_message=False)
        shared = len(_common_start([prompt, self._encode(other)]))
        return shared - (shared > 0 and prompt[shared - 1] not in self._controls)  # it might merge with other text

    def _keeps(self, messages: list[Message]) -> bool:
        """Whether all before the last message's text stays as it is when a new question comes."""
        kept = _common_start(self._encode(Chat(one, _TOOLS)) for one in _with_sequels(messages))
        return len(kept) >= len(self._before_text(messages[:-1], messages[-1], _TOOLS))

    def _before_text(self, earlier: Sequence[Message], last: Message, tools: Sequence[Tool] = ()) -> list[int]:
        return _common_start(self._encode(Chat([*earlier, {**last, "content": text}], tools)) for text in _TEXTS)

    def _common_end(self, starts: Iterable[list[int]]) -> list[int]:
        """From its first control token on, if it has one: what is before that depends on the message before."""
        end = _common_start(start[::-1] for start in starts)[::-1]
        return end[next((at for at, token in enumerate(end) if token in self._controls), 0) :]

    def _encode(self, chat: Chat) -> list[int]:
        """Nothing, if the template refuses."""
        with suppress(InvalidRequestError):
            return self._tokenizer.encode_rendered(self._dialect.render(chat))
        return []


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _with_sequels(messages: list[Message]) -> list[list[Message]]:
    replies = [*map(assistant_message, _TEXTS), assistant_message("Tide", "Hm")]
    return [messages, *([*messages, reply, _user("Go on")] for reply in replies)]


def _common_start(prompts: Iterable[list[int]]) -> list[int]:
    columns = takewhile(lambda tokens: tokens.count(tokens[0]) == len(tokens), zip(*prompts, strict=False))
    return [tokens[0] for tokens in columns]


def _ends(prompt: list[int], run: list[int]) -> Iterator[int]:
    """Of each place where the prompt has the run."""
    at = -1
    with suppress(ValueError):
        while run:
            at = prompt.index(run[0], at + 1)
            if prompt[at : at + len(run)] == run:
                yield at + len(run)
