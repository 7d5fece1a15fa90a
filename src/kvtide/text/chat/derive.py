"""Reads the formats of calls and of reasoning off what a template writes for samples."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from kvtide.text.chat.conversation import Call, Tool
from kvtide.text.chat.formats import ID, KEYWORDS, NAME, TAG, CallFormat, Parameters, ThoughtFormat, atoms
from kvtide.text.chat.parser import Expectation, ReplyParser, assemble

_ARGUMENTS = {"bottom": "shingle", "depth": 7041, "port": "Kinsale"}  # in order, since some templates sort them
_PROPERTIES = {
    name: {"type": "string" if isinstance(value, str) else "integer", "description": "As found"}
    for name, value in _ARGUMENTS.items()
}
TOOLS = [
    Tool("take_sounding", "Drops the lead", {"type": "object", "properties": _PROPERTIES, "required": ["depth"]}),
    Tool("weigh_anchor", "Sets off", {"type": "object", "properties": {}, "required": []}),
]
CALLS = [Call("a1b2c3d4e", TOOLS[0].name, _ARGUMENTS), Call("f5g6h7i8j", TOOLS[1].name, {})]
THOUGHT, TEXT = "Pondering", "Ahoy"

_THINK = "(?i:think|thought|reason)"
_MARK = rf"(?:{TAG.pattern})(?:{_THINK}\w*(?:{TAG.pattern}))?"  # one tag, or a word between two
_VALUES = "|".join(str(part) for pair in _ARGUMENTS.items() for part in pair)
_NAMES = {"<tool_call>": "hermes", "[TOOL_CALLS]": "mistral"}  # of JSON, by its opener


def derive_thought(prompt: str, plain: str, reasoned: str, calling: str) -> ThoughtFormat | None:
    """The others go on from the `prompt` with a reply: TEXT; THOUGHT and TEXT; and those two with a call."""
    opening, _, closing = plain.partition(TEXT)
    middle = reasoned.partition(THOUGHT)[2].partition(TEXT)[0]
    tail = re.sub(rf"(?:{TAG.pattern})\s*\Z", "", closing)
    found = re.search(rf"({_MARK})\s*{THOUGHT}\s*({_MARK})", calling)
    if found and all(re.search(_THINK, mark) for mark in found.groups()):
        if middle and not TAG.fullmatch(found[1]):  # where words name the parts, the answer is named too
            return ThoughtFormat(found[1], middle, answer_tail=tail)
        is_closed = opening.removeprefix(prompt).strip() == found[2]
        return ThoughtFormat(found[1], found[2], may_only_close=is_closed)
    # Or else a series of messages: the thought's ends, and the answer's begins as it would alone.
    start = common_start(prompt, opening)
    opener, head = reasoned.partition(THOUGHT)[0].removeprefix(start), opening.removeprefix(start)
    if not (reasoned.startswith(start) and (closer := TAG.match(middle)) and middle.endswith(head)):
        return None
    bridge = middle.removesuffix(head).removeprefix(closer[0])
    lead = "" if bridge else common_start(opener, head)
    opener, head, bridge = opener.removeprefix(lead), head.removeprefix(lead), bridge or lead
    if not (bridge and TAG.search(head) and TAG.search(opener)):
        return None
    before_text, text, _ = calling.partition(THOUGHT + closer[0] + bridge)[2].partition(TEXT)
    return ThoughtFormat(opener, closer[0], bridge, head, before_text if text else head, tail, lead)


def derive_calls(written: Callable[[Sequence[Call]], str], plain: str, bare_opener: str) -> CallFormat | None:
    """`written` gives a reply of just these calls. None unless the parser then reads that as the same calls.

    `plain` is a turn without calls. `bare_opener` is what the model may put before calls that have no opener.
    """
    one, two = written(CALLS[:1]), written(CALLS)
    with suppress(ValueError):
        form = _describe(_with_slots(one), _with_slots(two), plain, bare_opener)
        if _reads(form, two, CALLS):
            return form
        if _reads(form := replace(form, between="; " * form.is_bare * form.is_object), one, CALLS[:1]):
            return form
    return None


def common_start(first: str, second: str) -> str:
    return "".join(atom for atom, _ in takewhile(_are_equal, zip(atoms(first), atoms(second), strict=False)))


def common_end(first: str, second: str) -> str:
    pairs = zip(reversed(atoms(first)), reversed(atoms(second)), strict=False)
    return "".join(reversed([atom for atom, _ in takewhile(_are_equal, pairs)]))


def _are_equal(pair: tuple[str, str]) -> bool:
    return pair[0] == pair[1]


def _with_slots(text: str) -> str:
    return re.sub(rf"{'|'.join(call.id for call in CALLS)}|\b\d\b", ID, text)


def _describe(one: str, two: str, plain: str, bare_opener: str) -> CallFormat:
    """Raises ValueError if the texts have no shape that a format can have."""
    before, rest = one.split(CALLS[0].name, 1)
    name_closer, parameters, ending = _arguments(rest.replace(CALLS[0].name, NAME))
    # From the end of the first call's arguments to the second call's name:
    gap = two.partition(CALLS[1].name)[0][len(one) - len(ending) :] if CALLS[1].name in two else ""
    name_opener = tail = ""
    if parameters:
        if parameters.nests:  # whatever comes before each of its tags belongs to the tag
            tail = ending[: ending.index(">", ending.index("</")) + 1]
        else:
            tail = ending[: len(ending) - len(ending.lstrip())] + "".join(atoms(ending.lstrip())[:1])
        between, after = gap.removeprefix(tail), ending.removeprefix(tail)
        if not tail.strip():
            raise ValueError("nothing ends the arguments")
    elif "{" in before and "}" in ending:
        before, name_opener, tail = before[: before.rindex("{")], before[before.rindex("{") :], "}"
        between, after = gap.partition("}")[2].rpartition("{")[0], ending.partition("}")[2]
    else:
        between, after = gap, two.partition("{}")[2] or ending  # DeepSeek R1 closes the list only after two
    if tag := TAG.match(before):
        opener = before.strip() if tag[0] in plain else tag[0]
    elif re.search(r"\w", before) and not before[0].isspace():
        opener = before.partition("\n")[0].partition(ID)[0].strip()
    else:
        opener = bare_opener
    return CallFormat(
        name="llama3" if name_opener and not before else _name(opener, parameters),
        opener=opener,
        before=before,
        head=(name_opener, name_closer),
        parameters=parameters,
        tail=tail,
        between=between,
        after=after,
    )


def _arguments(text: str) -> tuple[str, Parameters | None, str]:
    """What comes before the sample's arguments, how they are written, and what follows."""
    if found := re.search(r'\{\s*"bottom"', text):
        return text[: found.start()], None, text[json.JSONDecoder().raw_decode(text, found.start())[1] :]
    text = re.sub(rf"(?<=</)(?:{'|'.join(_ARGUMENTS)})(?=>)", NAME, text)
    lead, to_string, after_string, to_other, after_other, _, ending = re.split(_VALUES, text)
    if lead == "(":
        return lead, KEYWORDS, ending.lstrip("\"'")
    key = common_end(lead, after_string)
    if NAME in after_string:  # both the call's head and the closer end in a bracket
        key = common_end(key, after_string.partition(NAME + ">")[2])
    after_string, after_other = after_string.removesuffix(key), after_other.removesuffix(key)
    closer = common_start(after_string, ending).rstrip()
    if not closer:
        raise ValueError("nothing ends a string")
    separator = after_string.removeprefix(closer)
    other = (to_other, after_other.removesuffix(separator))
    parameters = Parameters(key=key, string=(to_string, closer), other=other, separator=separator)
    return lead.removesuffix(key), parameters, ending.removeprefix(closer)


def _name(opener: str, parameters: Parameters | None) -> str:
    if "\N{FULLWIDTH VERTICAL LINE}" in opener:
        return "deepseek"
    if not parameters:
        return _NAMES.get(opener, "json")
    return "xml" if parameters.other[1] else "pythonic" if parameters.escapes else "gemma"


def _reads(form: CallFormat, text: str, calls: Sequence[Call]) -> bool:
    expected = Expectation(thinking="never", calls=form, tools={tool.name: tool.parameters or {} for tool in TOOLS})
    answer = assemble(ReplyParser(expected, checked=True).feed(text, is_last=True), str)
    read = [(call.name, json.loads(str(call.arguments))) for call in answer.calls]
    return not answer.text and read == [call[1:] for call in calls]
