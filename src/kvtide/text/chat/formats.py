"""The ways in which models write their reasoning and their tool calls, as data.

The parser, the grammar and the writer all work from these descriptions. Most are read off the chat template. Those
that stand here belong to models whose template does not write what they do.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

ID = "\0"  # in a format's text, where the model writes a call's id or number
NAME = "\1"  # and where it repeats the name of the tool, or of the argument
ITEM = "item"  # the name of an array's items, where values nest as elements
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|`+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Tags, words and single characters: a format's text is never cut within one."""
    return _ATOM.findall(text)


@dataclass(frozen=True)
class ThoughtFormat:
    """Reasoning lies between `opener` and `closer`, at the start of a reply.

    With a `bridge`, a reply is a series of messages. Each ends in the closer, and its head says what it is.
    """

    opener: str
    closer: str
    bridge: str = ""  # between two messages
    answer_head: str = ""
    preamble_head: str = ""  # of text that comes before a call
    answer_tail: str = ""  # between an answer and the token that ends the reply
    lead: str = ""  # begins a reply, if the prompt leaves that to the model
    may_only_close: bool = False  # whether a reply without reasoning begins with the closer
    efforts: tuple[str, ...] = ()  # all that the model knows, if its template would write any

    @property
    def ending(self) -> str:
        """After this, the model answers or calls."""
        return self.closer + self.bridge

    @cached_property
    def markers(self) -> frozenset[str]:
        """The texts that may be special tokens."""
        return frozenset(TAG.findall("".join((self.opener, self.ending, self.answer_head, self.answer_tail))))


THINK = ThoughtFormat("<think>", "</think>")
MISTRAL_THINK = ThoughtFormat("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ThoughtFormat("<|channel>thought", "<channel|>")
HARMONY = ThoughtFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|start|>assistant",
    "<|channel|>final<|message|>",
    "<|channel|>commentary<|message|>",
    efforts=("low", "medium", "high"),
)
THOUGHT_FORMATS = (THINK, MISTRAL_THINK, GEMMA_THOUGHT, HARMONY)


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """Arguments that are written one by one, and not as a JSON object: each as `key`, its name, and its value."""

    key: str = ""
    string: tuple[str, str]  # the text on each side of a string
    other: tuple[str, str]  # and of any other value. One that nothing closes is a literal, which shows its own end.
    separator: str = ""
    fence: tuple[str, str] = ("", "")  # may stand around a string, and is no part of it

    @property
    def escapes(self) -> bool:
        """Whether strings are as in Python. Any other is written as it is."""
        return self.string[1] == '"'

    @property
    def marks_strings(self) -> bool:
        """If not, only the schema tells 7 from "7"."""
        return self.string[0].strip() != self.other[0].strip()

    @property
    def nests(self) -> bool:
        """Whether arguments are elements, whose closer names them. Arrays and objects then hold elements too."""
        return NAME in self.other[1]

    def named(self, name: str) -> "Parameters":
        """For one argument."""
        string, other = ((opener, closer.replace(NAME, name)) for opener, closer in (self.string, self.other))
        return replace(self, string=string, other=other)

    def write(self, name: str, value: object) -> str:
        own = self.named(name)
        if isinstance(value, str):
            return self.key + name + (_json(value)[1:-1] if self.escapes else value).join(own.string)
        if self.nests and isinstance(value, Mapping | list):
            members = value.items() if isinstance(value, Mapping) else ((ITEM, item) for item in value)
            return self.key + name + self.separator.join(self.write(*pair) for pair in members).join(own.other)
        return self.key + name + (repr(value) if self.escapes else _json(value)).join(own.other)


CDATA = ("<![CDATA[", "]]>")
KEYWORDS = Parameters(string=('="', '"'), other=("=", ""), separator=", ")


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are `before`, each call with `between` them, and `after`. What is read may be looser than that.

    A call is its name within `head`, its arguments, and `tail`.
    """

    name: str
    opener: str  # wherever a reply has this, calls follow
    before: str
    head: tuple[str, str]
    parameters: Parameters | None = None  # without, the arguments are a JSON object
    tail: str = ""
    between: str = ""  # without, a reply has one call
    after: str = ""
    other_openers: tuple[str, ...] = ()  # each may stand for the opener
    first_opener: str = ""  # so may this, but only at the start of a reply
    tokens: frozenset[str] = frozenset()  # of the vocabulary, within the texts above

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, *self.other_openers)))

    @property
    def is_bare(self) -> bool:
        """Whether a reply may begin with a call that no opener announces."""
        return not (self.opener and self.before.startswith(self.opener))

    @property
    def is_object(self) -> bool:
        """Whether a whole call is one JSON object."""
        return self.head[0].startswith("{")

    @property
    def texts(self) -> list[str]:
        each = self.parameters
        of_each = (each.key, *each.string, *each.other, each.separator) if each else ()
        return [*self.openers, self.before, *self.head, *of_each, self.tail, self.between, self.after]

    @cached_property
    def markers(self) -> frozenset[str]:
        """The texts that may be special tokens."""
        return self.tokens.union(*map(TAG.findall, self.texts))

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Each call is a name and its arguments."""
        head = NAME.join(self.head)
        written = (head.replace(NAME, name) + self._arguments(arguments) + self.tail for name, arguments in calls)
        return (self.before + self.between.join(written) + self.after).replace(ID, "0")

    def _arguments(self, arguments: object) -> str:
        if not self.parameters or not isinstance(arguments, Mapping):
            return _json(arguments)
        return self.parameters.separator.join(self.parameters.write(*pair) for pair in arguments.items())


HERMES = CallFormat(
    name="hermes",
    opener="<tool_call>",
    before="<tool_call>\n",
    head=('{"name": "', '", "arguments": '),
    tail="}",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
)
GENERIC = replace(HERMES, name="generic")  # for a template that knows no tools: we write what it would
GRANITE = replace(
    HERMES,
    name="granite",
    opener="<|tool_call|>",
    before="<|tool_call|>[",
    between=", ",
    after="]",
    first_opener="<tool_call>",  # Granite 3.1 is told to write its special token, but spells out this
)
LFM2 = CallFormat(
    name="pythonic",
    opener="<|tool_call_start|>",
    before="<|tool_call_start|>[",
    head=("", "("),
    parameters=KEYWORDS,
    tail=")",
    between=", ",
    after="]<|tool_call_end|>",
)
KIMI = CallFormat(
    name="json",
    opener="<|tool_calls_section_begin|>",
    before="<|tool_calls_section_begin|><|tool_call_begin|>functions.",
    head=("", f":{ID}<|tool_call_argument_begin|>"),
    between="<|tool_call_end|><|tool_call_begin|>functions.",
    after="<|tool_call_end|><|tool_calls_section_end|>",
)
# The model names the recipient after the channel. Its template names it before.
HARMONY_CALLS = CallFormat(
    name="harmony",
    opener="<|channel|>commentary to=",
    before="<|channel|>commentary to=functions.",
    head=("", " <|constrain|>json<|message|>"),
    other_openers=("<|channel|>analysis to=",),
    first_opener="to=",
)
# For a template that shows tools and writes no calls, or fails to: by words of its prompt, or else by the opener.
ASKED_FOR = {GRANITE.opener: GRANITE, "List of tools: ": LFM2, KIMI.opener: KIMI, HERMES.opener: HERMES}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
