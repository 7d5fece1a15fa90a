"""Writes what a reply must look like as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvtide.sampling_params import StructuredOutputsParams
from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import Chat
from kvtide.text.chat.formats import CallFormat
from kvtide.text.chat.parser import Expectation
from kvtide.text.grammar.calls import calls_rule
from kvtide.text.grammar.rules import ANYTHING, MAX_CHARS, Rules, either, quoted

# Denied its line break after a brace, a model writes one within a string; given any white space, it may write no more.
_ANSWER_STYLE = {"whitespace_pattern": r" |\n[ \t]{0,24}"}


class Constraint(NamedTuple):
    field: str  # of the request, for errors
    lark: str
    regex: str | None = None  # what the rules call @inner: a regex, or a grammar of the user's
    grammar: str | None = None
    # A compiled grammar is kept for these alone: finding it ready would show that another has used it.
    tenant: str = ""
    salt: str = ""
    begun: str = ""  # the part of the reply that the prompt holds
    may_restart: bool = False  # if that part does not fit: whether the grammar starts after it, or is refused


class GrammarWriter:
    """For one request. `special_ids` has the tokens that a grammar can only name by their number."""

    def __init__(self, special_ids: Mapping[str, int], expected: Expectation) -> None:
        markers = expected.thought.markers | (expected.calls.markers if expected.calls else set())
        self._special_ids = {token: special_ids[token] for token in markers if token in special_ids}
        self._expected = expected

    def write(self, structure: StructuredOutputsParams | None, field: str, chat: Chat | None) -> Constraint | None:
        """`field` is where the request has the structure. A reply that is free to call tools may do that instead."""
        form = self._expected.calls if chat else None
        is_required = bool(chat and form and chat.choice.mode == "required")
        is_strict = bool(chat and form and (chat.choice.names or any(tool.strict for tool in chat.tools)))
        if not (structure or is_required or is_strict):
            return None
        structure = None if is_required else structure
        blamed = "tools" if not structure else f"{field} or tools" if form else field
        rules = Rules(self._special_ids, blamed)
        head = "" if self._expected.thinking == "never" else self._head(rules, self._expected.thought.answer_head)
        replies = [f"{head} {_structure(rules, structure, field)}"] if structure else []
        if chat and form:
            calls = calls_rule(rules, form, chat.callable_tools, chat.choice.parallel)
            if structure or is_required:
                replies.append(f"{rules.literal(form.before)} {calls}")
            else:
                replies += self._text_or_calls(rules, form, head, calls)
        inner = (structure.regex, structure.grammar) if structure else (None, None)
        rules.count("".join(filter(None, inner)))
        return Constraint(blamed, rules.lark(f"{self._thought(rules)} {either(*replies)}"), *inner)

    def _head(self, rules: Rules, text: str) -> str:
        """The lexer never goes back, so what a message's head shares with a call's is a lexeme of its own."""
        before = self._expected.calls.before if self._expected.calls else ""
        shared = before if text.startswith(before) else ""
        return f"{rules.literal(shared)} {rules.literal(text.removeprefix(shared))}".strip()

    def _thought(self, rules: Rules) -> str:
        if self._expected.thinking == "never":
            return ""
        form = self._expected.thought
        rest = rules.text_through(ANYTHING, form.closer) + " " + (rules.literal(form.bridge) or r"/\n{0,2}/")
        if self._expected.thinking == "begun":
            return rest
        return f"({rules.literal(form.lead)})? " * bool(form.lead) + f"({self._head(rules, form.opener)} {rest})?"

    def _text_or_calls(self, rules: Rules, form: CallFormat, head: str, calls: str) -> list[str]:
        """Free text, until the model begins a call. With channels, the head has settled which it is."""
        thought = self._expected.thought
        if head:
            calls = f"{rules.literal(form.before)} {calls}"
            sequel = f"({rules.literal(thought.answer_tail)} ({rules.literal(thought.bridge)} {calls})?)?"
            return [f"{head} {ANYTHING} {sequel * bool(thought.answer_tail)}", calls]
        starts = [thought.opener] * (self._expected.thinking == "maybe")
        starts += [form.first_opener, (form.before + form.head[0])[:1] * form.is_bare]
        exclusions = (rf"~(/\s*/ {quoted(start)} {ANYTHING})" for start in starts if start)
        text = rules.define("TEXT", " & ".join([ANYTHING, *exclusions]))
        openings = [rules.text_through(text, opener) for opener in form.openers]
        openings += [quoted(form.first_opener)] * bool(form.first_opener)
        opening = either(*openings) + "?" * form.is_bare if openings else ""
        texts = [text, rules.text_through(text, thought.answer_tail)] if thought.answer_tail else [text]
        return [*texts, f"{opening} {rules.literal(form.before.removeprefix(form.opener))} {calls}"]


def _structure(rules: Rules, structure: StructuredOutputsParams, field: str) -> str:
    if structure.choice is not None:
        return rules.define("CHOICE", " | ".join(map(quoted, structure.choice)))
    if structure.regex is not None or structure.grammar is not None:
        return "@inner"
    schema = {"type": "object"} if structure.json is None else structure.json
    return rules.json(_read_schema(schema, field), _ANSWER_STYLE, field)


def _read_schema(schema: Mapping[str, Any] | str, field: str) -> Mapping[str, Any]:
    if isinstance(schema, str) and len(schema) > MAX_CHARS:  # parsed, it would take thirty times the room
        raise InvalidRequestError(f"{field} has a schema of more than {MAX_CHARS:,} characters", field)
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} has a schema that is not valid JSON: {error}", field) from error
    if not isinstance(parsed, Mapping):
        raise InvalidRequestError(f"{field} must have a JSON object as its schema", field)
    return parsed
