import itertools
import json
import os
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvtide.text.chat import formats
from kvtide.text.chat.dialect import Dialect
from kvtide.text.chat.parser import Expectation, ReplyParser, assemble
from kvtide.text.tokenizer import Tokenizer
from tests import dialects
from tests.dialects import spelled

SCHEMA = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "list": {"$ref": "#/$defs/list"},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"list": {"type": "array"}},
}
FORMATS = {}
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module", autouse=True)
def derived_formats(tiny_model, tmp_path_factory):
    folder = dialects.with_markers(tiny_model, tmp_path_factory.mktemp("marked"))
    FORMATS.update({name: Dialect(Tokenizer(folder, source)).call_format for name, source in dialects.FORMATS.items()})


def read(chunks, dialect="hermes", checked=False, **expected):
    expected = {"thought": formats.HARMONY if dialect == "harmony" else formats.THINK} | expected
    parser = ReplyParser(Expectation(calls=FORMATS[dialect], tools={"f": SCHEMA, "g": {}}, **expected), checked=checked)
    *earlier, last = chunks or [""]
    pieces = [piece for chunk in earlier for piece in parser.feed(chunk)]
    reasoning, text, calls = assemble([*pieces, *parser.feed(last, is_last=True)], str)
    return reasoning, text, [(call.name, call.arguments) for call in calls]


XML = "<tool_call>\n<function=f>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>Hm.<|end|>", "<|channel|>final<|message|>"
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"),
    *(
        '{"name": "f", "arguments": ',
        '{"name":"h","parameters":',
        '{"name": "g"}',
        '{"a": "}<\\""}',
        "{}",
        "<tool",
        "</to",
    ),
    *'{}[]",;\\<f \n潮',
]


@pytest.mark.parametrize("dialect", dialects.FORMATS)
def test_any_damage_and_any_chunking_give_the_same_reasoning_text_and_calls(dialect):
    form, rng = FORMATS[dialect], random.Random(dialect)
    sound = form.write([("f", {"s": "a b", "n": "7", "x": [1, {"y": "z"}]}), ("g", {})])
    fragments = [*FRAGMENTS, *form.texts, ANALYSIS, FINAL, "<|end|>", "<|start|>assistant", "'"]
    for _ in range(int(os.environ.get("KVTIDE_TEST_EXAMPLES", 60))):
        parts = formats.atoms(sound * rng.randint(0, 2))
        for _ in range(rng.randint(0, 5)):
            at = rng.randint(0, len(parts))
            parts[at : at + rng.choice([0, 0, 1, 3, 99])] = rng.choices(fragments, k=rng.randint(0, 2))
        reply, thinking, checked = "".join(parts), rng.choice(["never", "maybe", "begun"]), rng.random() < 0.5
        edges = [0, *sorted(rng.choices(range(len(reply) + 1), k=5)), None]
        whole = read([reply], dialect, checked, thinking=thinking)
        for chunks in (reply, [reply[start:end] for start, end in itertools.pairwise(edges)]):
            assert read(chunks, dialect, checked, thinking=thinking) == whole, reply
        if thinking == "never" and not whole[2]:
            assert whole[1] == reply
        assert not checked or all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


values = st.recursive(
    st.integers(-9, 9) | st.sampled_from(FRAGMENTS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "}"]), inner),
    max_leaves=4,
)
calls = st.lists(st.tuples(st.sampled_from("fg"), st.dictionaries(st.just("a"), values)), min_size=1, max_size=3)


@settings(seeded, max_examples=50)
@given(calls, st.sampled_from(["hermes", "llama3", "mistral", "mistral-args"]), st.booleans())
def test_calls_come_back_as_they_were_written_a_letter_at_a_time(calls, dialect, checked):
    calls = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    reply = f"<think>\nHm <tool_call>\n</think>\n\nLet me see.\n{spelled(dialect, *calls)}\n"
    assert read(reply, dialect, checked) == ("Hm <tool_call>", "Let me see.", calls)


@pytest.mark.parametrize(
    ("dialect", "reply", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', "{}"),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}', "{}"),
        ("hermes", '<tool_call>{"arguments": {"a":1}, "name": "f"}</tool_call>', '{"a": 1}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', '{"a": 1}'),
        ("hermes", '<tool_call>[{"name": "f", "arguments": {"a":1}}]</tool_call>', '{"a":1}'),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": 1}\n</tool_call>', '{"a": 1}'),
        ("hermes", '<tool_call>{"name": "f"}\n</tool_ca', "{}"),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>\n<tool', "{}"),
        ("llama3", ' {"type": "function", "name": "f", "parameters": {"a": 1}}', '{"a": 1}'),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {}}]', "{}"),
        ("granite", '<tool_call>[{"arguments": {}, "name": "f"}]', "{}"),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "abcdefghi"}]', "{}"),
        ("mistral-args", "[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{}", "{}"),
        ("qwen3-coder", "<tool_call><function=f><parameter=s>a</parameter></function>", '{"s": "a"}'),
        ("qwen3-coder", XML.format("s", "\n a\n"), '{"s": "\\n a\\n"}'),
        ("qwen3-coder", XML.format("s", "a</parameter>b"), '{"s": "a</parameter>b"}'),
        ("glm", "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value></arg_value>\n</tool_call>", '{"s": ""}'),
        (
            "pythonic",
            """[f(s='it\\'s', x=(1, True,), y={'a': None},)]""",
            """{"s": "it's", "x": [1, true], "y": {"a": null}}""",
        ),
        ("pythonic", '[f(s="""a\n")""", x="\\ud83c\\udf0a\\d")]', '{"s": "a\\n\\")", "x": "🌊\\\\d"}'),
        ("lfm2", '<|tool_call_start|>[f(s="say "hi"", x=Cork)]', '{"s": "say \\"hi\\"", "x": "Cork"}'),
        ("gemma4", '<|tool_call>call:f{x:{a b:[<|"|>"}\\<|"|>]}}<tool_call|>', '{"x": {"a b": ["\\"}\\\\"]}}'),
        ("harmony", "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", "{}"),
        ("harmony", "<|channel|>analysis to=functions.f code<|message|>{}", "{}"),
        ("harmony", " to=functions.f<|channel|>commentary<|message|>{}", "{}"),
    ],
)
def test_loose_spellings_are_calls(dialect, reply, arguments):
    assert read(reply, dialect) == read([reply], dialect, checked=True) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *[("s", text, text) for text in ("7", "null", '"a"', "{}")],
        *[("n", text, 7) for text in ("7", " 7 ", "7.0")],
        *[("n", text, text) for text in ("seven", "NaN", "1e999", "9" * 30)],
        ("maybe", "None", None),
        ("maybe", "7", "7"),
        ("list", "['a', True]", ["a", True]),
        ("list", "[" * 300 + "]" * 300, "[" * 300 + "]" * 300),
        ("loop", "7", 7),
        ("unknown", "false", False),
        ("unknown", "007", "007"),
    ],
    ids=lambda value: str(value)[:9],
)
def test_a_parameter_takes_the_type_of_its_schema(name, text, value):
    [(_, arguments)] = read([XML.format(name, text)], "qwen3-coder")[2]
    assert arguments == json.dumps({name: value})


@pytest.mark.parametrize("dialect", ["hermes", "mistral-args", "pythonic", "gemma4", "dsml"])
def test_a_value_of_the_wrong_type_is_mended_in_any_format(dialect):
    reply = FORMATS[dialect].write([("f", {"n": "7", "s": 7, "list": "[1]", "maybe": "null", "x": "7"})])
    [(_, arguments)] = read(reply, dialect)[2]
    assert json.loads(arguments) == {"n": 7, "s": "7", "list": [1], "maybe": "null", "x": "7"}


@pytest.mark.parametrize("reply", ['{"name": "Ann", "parameters": {"age": 3}}', 'Say {"name": "f", "parameters": {}}'])
def test_bare_json_is_text_unless_it_begins_the_reply_and_names_a_tool(reply):
    assert read(reply, "llama3") == ("", reply, [])


@pytest.mark.parametrize("dialect", [name for name in dialects.FORMATS if name not in ("pythonic", "lfm2")])
def test_a_string_is_given_as_it_comes(dialect):
    parser = ReplyParser(Expectation(thinking="never", calls=FORMATS[dialect], tools={"f": SCHEMA}))
    begun = FORMATS[dialect].write([("f", {"s": "a long text"})]).partition(" text")[0]
    assert parser.feed(begun) == [("call", "f"), ("arguments", '{"s": "a long')]


@pytest.mark.parametrize("dialect", dialects.FORMATS)
def test_a_checked_call_that_is_cut_off_is_text(dialect):
    reply = FORMATS[dialect].write([("f", {"n": 1, "s": "a long text"})]).partition(" text")[0]
    assert read(reply, dialect, checked=True) == ("", reply, [])


@pytest.mark.parametrize(
    ("dialect", "reply"),
    [
        ("hermes", spelled("hermes", ("f", "{a: 1}"))),
        ("hermes", spelled("hermes", ("f", '{"a": "\\ud83c"}'))),
        ("glm", "<tool_call> is a tag."),
        ("qwen3-coder", "<tool_call><function=f><parameter=s>a</function></tool_call>"),
        ("pythonic", "[f(1, 2)]"),
        ("pythonic", "[f(n=1 +)]"),
        ("pythonic", "[print(s=1)]"),
    ],
)
def test_a_checked_call_that_is_malformed_is_text(dialect, reply):
    assert read(reply, dialect, checked=True) == ("", reply, [])


def test_without_parallel_calls_only_the_first_is_given():
    assert read(spelled("hermes", ("f", "{}"), ("g", "{}")), parallel=False) == ("", "", [("f", "{}")])


def test_a_thought_that_the_prompt_opened_or_the_limit_cut_is_reasoning():
    assert read("Hm.\n</think>\nYes", thinking="begun") == ("Hm.", "Yes", [])
    assert read("<think>Hm </thi") == ("Hm </thi", "", [])


@pytest.mark.parametrize("dialect", ["hermes", "qwen3-coder", "mistral-args"])
def test_a_call_within_reasoning_counts_only_if_the_reply_ends_with_it(dialect):
    call = FORMATS[dialect].write([("f", {"s": "a"})])
    for reply, expected in {
        f"Hm.\n{call}\n": ("Hm.", "", [("f", '{"s": "a"}')]),
        f"{call} No. {call}": (f"{call} No.", "", [("f", '{"s": "a"}')]),
        f"{call}</think>Yes": (call, "Yes", []),
        f"{call} or": (f"{call} or", "", []),
        f"{call[:25]}</think>Yes": (call[:25].rstrip(), "Yes", []),
    }.items():
        assert read([reply], dialect, thinking="begun") == read(reply, dialect, thinking="begun") == expected


def test_a_preamble_before_a_call_is_text():
    messages = [ANALYSIS, "<|channel|>commentary<|message|>I look.<|end|>", FORMATS["harmony"].write([("f", {})])]
    assert read("<|start|>assistant".join(messages), "harmony") == ("Hm.", "I look.", [("f", "{}")])


@pytest.mark.parametrize(
    ("thought", "reply", "reasoning", "text"),
    [
        (formats.GEMMA_THOUGHT, "<|channel>thought\nHm.\n<channel|>Yes", "Hm.", "Yes"),
        (formats.MISTRAL_THINK, "[THINK]Hm.[/THINK]Yes", "Hm.", "Yes"),
        (formats.GEMMA_THOUGHT, "<think>Yes", "", "<think>Yes"),
        (formats.HARMONY, f"{ANALYSIS}<|start|>assistant{FINAL} Yes", "Hm.", " Yes"),
        (formats.HARMONY, f"{FINAL}Yes", "", "Yes"),
        (formats.HARMONY, "<|channel|>final json<|message|>{}", "", "{}"),
        (formats.HARMONY, f"{ANALYSIS}<|start|>", "Hm.", ""),
        (formats.HARMONY, f"{ANALYSIS}<|start|>assistant<|channel|>final", "Hm.", ""),
        (formats.HARMONY, "<|channel|>", "", ""),
        (formats.HARMONY, "<|channel|>aside<|message|>Yes", "", "<|channel|>aside<|message|>Yes"),
    ],
)
def test_channels_are_reasoning_and_text_whole_or_a_letter_at_a_time(thought, reply, reasoning, text):
    assert read([reply], thought=thought) == read(reply, thought=thought) == (reasoning, text, [])
