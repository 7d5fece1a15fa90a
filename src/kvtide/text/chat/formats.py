"""The ways in which models write their reasoning and their tool calls."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ThoughtFormat:
    """Reasoning lies between `opener` and `closer`, at the start of a reply."""

    opener: str
    closer: str
    bridge: str = ""  # follows the closer
    answer_head: tuple[str, str] = ("", "")  # comes before the answer; the model may put a format's name in between

    @property
    def markers(self) -> frozenset[str]:
        """The texts that may be special tokens."""
        return frozenset(re.findall("<[^<>]+>", "".join((self.opener, self.closer, self.bridge, *self.answer_head))))


THINK = ThoughtFormat("<think>", "</think>")
GEMMA_THOUGHT = ThoughtFormat("<|channel>thought", "<channel|>")
HARMONY = ThoughtFormat(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", ("<|channel|>final", "<|message|>")
)
THOUGHT_FORMATS = (THINK, GEMMA_THOUGHT, HARMONY)


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A forced reply is `before`, the calls with `between` them, and `after`. What is read may be looser."""

    name: str
    opener: str  # wherever a reply has this, calls follow
    closer: str = ""
    before: str
    between: str
    after: str = ""
    head: tuple[str, str]  # the text on each side of the name; the arguments follow
    tail: str = "}"
    is_bare: bool = False  # a reply that begins with a call needs no opener
    first_opener: str = ""  # opens calls too, but only at the start of a reply
    has_json_head: bool = True

    @property
    def markers(self) -> frozenset[str]:
        """The texts that may be special tokens."""
        return frozenset({self.opener, self.closer, *(() if self.has_json_head else ("[ARGS]", "[CALL_ID]"))}) - {""}


HERMES = CallFormat(
    name="hermes",
    opener="<tool_call>",
    closer="</tool_call>",
    before="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    head=('{"name": "', '", "arguments": '),
)
GENERIC = replace(HERMES, name="generic")  # for a template that knows no tools: we write what it would
LLAMA3 = CallFormat(
    name="llama3",
    opener="<|python_tag|>",
    before="",
    between="; ",
    head=('{"name": "', '", "parameters": '),
    is_bare=True,
)
MISTRAL = CallFormat(
    name="mistral", opener="[TOOL_CALLS]", before="[TOOL_CALLS][", between=", ", after="]", head=HERMES.head
)
_MISTRAL_SPACED = replace(MISTRAL, before="[TOOL_CALLS] [")
MISTRAL_ARGS = CallFormat(
    name="mistral",
    opener="[TOOL_CALLS]",
    before="[TOOL_CALLS]",
    between="[TOOL_CALLS]",
    head=("", "[ARGS]"),
    tail="",
    has_json_head=False,
)
# Granite 3.1 is told to write its special token, but spells out another.
GRANITE = replace(MISTRAL, name="granite", opener="<|tool_call|>", before="<|tool_call|>[", first_opener="<tool_call>")

_SPELLINGS = (
    (HERMES, r'<tool_call>\s*\{\s*"name":\s*"NAME"'),
    (_MISTRAL_SPACED, r'\[TOOL_CALLS\] \[\{\s*"name":\s*"NAME"'),
    (MISTRAL, r'\[TOOL_CALLS\]\[\{\s*"name":\s*"NAME"'),
    (MISTRAL_ARGS, r"\[TOOL_CALLS\]NAME\["),
    (LLAMA3, r'\{"name": "NAME", "parameters": \{"ARGUMENT"'),
    (GRANITE, r"<\|tool_call\|> followed by a JSON list"),  # its template asks for calls, but writes none
)


def recognize(rendered: str, name: str, argument: str) -> CallFormat:
    """The format in which a template has written a call of `name` with one argument."""
    for call_format, pattern in _SPELLINGS:
        if re.search(pattern.replace("NAME", name).replace("ARGUMENT", argument), rendered):
            return call_format
    return GENERIC
