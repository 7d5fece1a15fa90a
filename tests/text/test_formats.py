"""What must hold for every template that knows tools: our own small ones, and any in KVTIDE_TEST_TEMPLATES."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import Call, Chat, Tool, ToolChoice, assistant_message, tool_message
from kvtide.text.chat.derive import common_start
from kvtide.text.chat.dialect import Dialect
from kvtide.text.chat.parser import ReplyParser, assemble
from kvtide.text.chat.traits import Traits
from kvtide.text.grammar.source import GrammarWriter
from kvtide.text.grammar.subschemas import without_dead_ends
from kvtide.text.grammar.worker import _Worker
from kvtide.text.tokenizer import Tokenizer
from tests import dialects
from tests.tiny import EOS_TOKEN_ID

SOURCES = dialects.FORMATS | dialects.PUBLISHED
ARGUMENTS = {
    "code": 'if a < b:\n    print("潮", {1: [2]})',
    "count": -7,
    "deep": {"tags": ["a, b", "c"]},
    "is_wet": True,
    "ratio": 0.5,
    "zip": "007",
}
TYPES = {str: "string", int: "integer", bool: "boolean", float: "number", dict: "object"}


def tool(name, properties, required=(), **fields):
    described = {key: {**schema, "description": "As found"} for key, schema in properties.items()}
    return Tool(name, "Sounds it", {"type": "object", "properties": described, "required": [*required]}, **fields)


TOOLS = [tool("sea.log", {key: {"type": TYPES[type(value)]} for key, value in ARGUMENTS.items()}), tool("now", {})]
CALLS = [Call("abcdefghi", "sea.log", ARGUMENTS), Call("bcdefghij", "now", {})]
SYSTEM = {"role": "system", "content": "Be brief."}


def user(text):
    return {"role": "user", "content": text}


def round_of(calls, text="", reasoning=None):
    results = (tool_message(call.id, f"Result of {call.id}") | {"name": call.name} for call in calls)
    return [assistant_message(text, reasoning, calls), *results]


@pytest.fixture(scope="module", params=SOURCES)
def tokenizer(request, tiny_model, tmp_path_factory):
    return Tokenizer(dialects.with_template(tiny_model, tmp_path_factory.mktemp("family"), SOURCES[request.param]))


@pytest.fixture(scope="module")
def dialect(tokenizer):
    return Dialect(tokenizer)


def heard(tokenizer, expected, tokens):
    """The text of a reply, as the parser gets it."""
    shown = expected.calls.markers | expected.thought.markers
    stream = tokenizer.stream_factory([], (), continues_prompt=False, shown=shown)()
    return "".join(stream.push(token, False) for token in tokens)


def parsed(expected, chunks, checked):
    parser = ReplyParser(expected, checked=checked)
    answer = assemble([piece for chunk in chunks for piece in parser.feed(chunk)] + [*parser.feed("", True)], str)
    return answer.reasoning, answer.text, [(call.name, json.loads(call.arguments)) for call in answer.calls]


def test_the_template_has_its_own_format(dialect):
    assert dialect.call_format.name != "generic"


def test_the_prompt_is_that_of_transformers(tokenizer, dialect):
    traits, chatting = Traits(tokenizer), [SYSTEM, user("How deep?"), assistant_message("Deep."), user("And now?")]
    cases = [(chatting[:2], []), (chatting, [])] * bool(traits.render(chatting))  # some render only with tools
    cases += [(chatting, TOOLS)] * traits.shows_tools
    calls = CALLS if traits.takes_parallel_calls else CALLS[:1]
    cases += [([*chatting, *round_of(calls)], TOOLS * traits.shows_tools)] * traits.writes_calls
    for messages, tools in cases:
        [theirs], _ = render_jinja_template(
            [[traits.with_reasoning(traits.style.apply(message)) for message in messages]],
            [one.for_template() for one in tools] or None,
            chat_template=tokenizer.template.source,
            add_generation_prompt=True,
            **tokenizer.named_tokens,
        )
        assert tokenizer.encode_rendered(dialect.render(Chat(messages, tools))) == tokenizer.encode(theirs, False)


def test_calls_that_the_template_writes_parse_back_at_every_chunk_boundary(tokenizer, dialect):
    calls = CALLS if Traits(tokenizer).takes_parallel_calls else CALLS[:1]
    chat = Chat([user("How deep?")], TOOLS)
    following = dialect.render(Chat([*chat.messages, *round_of(calls, reasoning="Hm.")], TOOLS))
    prompt = common_start(dialect.render(chat), following)
    expected = dialect.expect(chat, prompt)
    tokens = tokenizer.encode_rendered(following[len(prompt) :].partition("Result of")[0])
    reply = heard(tokenizer, expected, tokens[: (*tokens, EOS_TOKEN_ID).index(EOS_TOKEN_ID)])
    whole = parsed(expected, [reply], checked=True)
    assert whole[2] == [call[1:] for call in calls]
    assert whole[0] == "Hm." * ("Hm." in following)
    assert parsed(expected, reply, checked=True) == parsed(expected, reply, checked=False) == whole
    if tokenizer.template.source in dialects.PUBLISHED.values():
        for cut in range(len(reply)):
            assert parsed(expected, [reply[:cut], reply[cut:]], checked=False) == whole


@pytest.mark.parametrize("tokenizer", ["addressed", "series", "words", "closing"], indirect=True)
@pytest.mark.parametrize("thought", ["", "Hm."])
@pytest.mark.parametrize("calls", [[], [Call("abcdefghi", "user_id", {})]])
def test_nothing_of_a_replys_frame_is_left_in_its_text(tokenizer, dialect, thought, calls):
    chat = Chat([user("How deep?")], [tool("user_id", {})])
    prompt, messages = dialect.render(chat), [*chat.messages, assistant_message("Deep.", thought, calls)]
    reply = dialect.render(replace(chat, messages=messages)).removeprefix(prompt).partition("<|im_end|>")[0]
    for chunks in ([reply], reply):
        assert parsed(dialect.expect(chat, prompt), chunks, False) == (thought, "Deep.", [call[1:] for call in calls])


@pytest.mark.parametrize("tokenizer", ["elements"], indirect=True)
def test_nested_elements_take_the_types_of_their_schema(dialect):
    row = {"type": "object", "properties": {"item": {"type": "string"}, "rows": {"type": "array"}}}
    chat = Chat([], [tool("f", {"rows": {"type": "array", "items": row}, "free": {}})])
    arguments = {"rows": [{"item": "007", "rows": []}, {"rows": [[1], [2, 3]]}, {}], "free": {"free": ""}}
    reply = dialect.call_format.write([("f", arguments)])
    assert parsed(dialect.expect(chat, ""), reply, False) == ("", "", [("f", arguments)])


GREETING, REPLY, EMPTY = (assistant_message(text) for text in ("Mark 1", "Mark 2", ""))
HISTORIES = [
    [SYSTEM, GREETING, user("Mark 2")],
    [GREETING, REPLY, user("Mark 3")],
    [user("Mark 0"), GREETING, REPLY, user("Mark 3")],
    [user("Mark 0"), EMPTY, user("Mark 1")],
    [user("Mark 0"), GREETING, *round_of(CALLS, "Looking", "Hm."), REPLY, user("Mark 3")],
    [user("Mark 0"), *round_of(CALLS)[:1], user("Mark 1")],
    [user("Mark 0"), *round_of([Call("call_" + "7" * 24, "now", '{"botched": ')]), user("Mark 1")],
    [user("Mark 0"), tool_message("1", "Mark 1"), REPLY, user("Mark 3")],
]
PLAIN_TOOLS = [
    Tool("now"),
    Tool("sea.log", None, {"properties": {"a": {}, "b": {"type": ["array", "null"]}, "c": {"enum": [1, "x"]}}}),
]


def test_what_clients_really_send_renders(dialect):
    for number, history in enumerate(HISTORIES):
        prompt = dialect.render(Chat(history, PLAIN_TOOLS))
        marks = [message["content"] for message in history if message["content"].startswith("Mark")]
        is_dropped = "Mark 1" not in prompt and number == 4  # as some templates do with the text beside calls
        assert all(mark in prompt for mark in marks if not (is_dropped and mark == "Mark 1")), number


def test_a_formats_tokens_in_a_call_or_a_result_stay_text(tokenizer, dialect):
    def controls(text):
        call = Call("abcdefghi", "sea.log", {"code": text})
        messages = [user("Hi"), assistant_message("", None, [call]), tool_message(call.id, text)]
        tokens = tokenizer.encode_rendered(dialect.render(Chat(messages, TOOLS)))
        return [token for token in tokens if token in tokenizer.added_ids.values()]

    assert controls(" ".join(dialect.call_format.markers) + ".") == controls("plain")


STRICT = tool(
    "sound",
    {
        "note": {"type": "string", "maxLength": 5},
        "port": {"enum": ["Cork", "7", 8]},
        "code": {"type": "string", "pattern": r"^[A-Z]/\d{2}$"},
        "day": {"type": ["string", "null"], "format": "date"},
        "depth": {"type": "integer", "minimum": 1, "maximum": 9},
        "flags": {"type": "array", "items": {"type": "boolean"}},
        "place": {"$ref": "#/$defs/place"},
    },
    required=["port", "depth"],
    strict=True,
)
STRICT.parameters["$defs"] = {
    "place": {"type": "object", "properties": {"x": {"enum": ["a"]}}, "required": ["x"], "additionalProperties": False}
}


@pytest.fixture(scope="module")
def matcher_of(tokenizer, dialect):
    size = max(tokenizer.added_ids.values()) + 1
    worker = _Worker(tokenizer.folder, size, [EOS_TOKEN_ID])

    def compile_for(chat):
        expected = replace(dialect.expect(chat, ""), thinking="maybe" if dialect.thought_format else "never")
        constraint = GrammarWriter(tokenizer.special_ids, expected).write(None, "", chat)
        return worker._compile(constraint.lark, None, None, ""), expected

    return compile_for


def test_whatever_the_grammar_allows_parses_and_meets_the_schema(tokenizer, dialect, matcher_of):
    tools = [STRICT, TOOLS[1]]
    start, expected = matcher_of(Chat([], tools, ToolChoice("required")))
    rng, thought = random.Random(0), expected.thought
    opening = tokenizer.encode(thought.opener + "Hm." + thought.ending, False) if dialect.thought_format else []
    for _ in range(8):
        matcher, tokens = start.deep_copy(), [*opening]
        assert matcher.consume_tokens(tokens)
        while tokens[-1:] != [EOS_TOKEN_ID]:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            tokens.append(int(rng.choice(np.flatnonzero(mask))))
            assert matcher.consume_token(tokens[-1]), tokenizer.decode(tokens, False)
        reply = heard(tokenizer, expected, tokens[:-1])
        _, text, calls = parsed(expected, [reply], checked=True)
        assert calls, reply
        assert not text, reply
        for name, arguments in calls:
            jsonschema.validate(arguments, next(one.parameters for one in tools if one.name == name))


@pytest.mark.parametrize("mode", ["required", "auto"])
def test_the_grammar_takes_calls_as_the_format_writes_them(tokenizer, dialect, matcher_of, mode):
    form = dialect.call_format
    matcher, expected = matcher_of(Chat([], [*TOOLS, STRICT], ToolChoice(mode)))
    flat = {key: value for key, value in ARGUMENTS.items() if key != "deep"}
    reply = form.write([("sea.log", flat), ("now", {})][: 2 if form.between else 1])
    if mode == "auto" and not form.is_bare and not expected.thought.bridge:
        reply = "I will look. " + reply
    assert matcher.consume_tokens(tokenizer.encode(reply, False)), matcher.get_error()
    assert matcher.is_accepting()


@pytest.mark.parametrize("tokenizer", ["qwen3-coder"], indirect=True)
def test_a_keyword_that_no_grammar_takes_is_refused_only_in_a_strict_tool(matcher_of):
    loose = tool("f", {"a": {"type": "string", "pattern": "(?=a)b"}, "b": {"type": "array", "uniqueItems": True}})
    loose.parameters["properties"] |= {"c": {"type": "string", "maxLength": 4096}, "d": {"$ref": "#/x"}, "e": True}
    assert not matcher_of(Chat([], [loose], ToolChoice("required")))[0].is_error()
    with pytest.raises(ValueError, match=r"uniqueItems|look|#/x"):
        matcher_of(Chat([], [replace(loose, strict=True)]))


@pytest.mark.parametrize("tokenizer", ["hermes", "qwen3-coder", "gemma4"], indirect=True)
@pytest.mark.parametrize("never", [False, {"$ref": "#/$defs/loop"}, {"$ref": "#/properties/a"}, {"$ref": "#"}])
def test_a_loose_tool_that_no_arguments_can_meet_is_still_called(tokenizer, dialect, matcher_of, never):
    schema = {"properties": {"a": never}, "required": ["a"], "$defs": {"loop": {"$ref": "#/$defs/loop"}}}
    matcher, _ = matcher_of(Chat([], [Tool("f", None, schema)], ToolChoice("required")))
    assert matcher.consume_tokens(tokenizer.encode(dialect.call_format.write([("f", {"a": {}})]), False))
    assert matcher.is_accepting()


def test_a_recursive_schema_that_can_be_met_stays_as_it_is():
    node = {"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "no": False}, "required": ["next"]}
    assert without_dead_ends(node) == node


@pytest.mark.parametrize("tokenizer", ["gemma4"], indirect=True)
def test_a_schema_that_unfolds_without_end_is_refused(matcher_of):
    wide = {"type": "object", "properties": {f"p{number}": {"$ref": "#/$defs/wide"} for number in range(100)}}
    with pytest.raises(InvalidRequestError, match="grammar of more than"):
        matcher_of(Chat([], [Tool("f", None, {**wide, "$defs": {"wide": wide}})], ToolChoice("required")))
