import itertools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvtide.text.chat import formats
from kvtide.text.chat.parser import Expectation, ReplyParser, assemble
from tests.dialects import spelled

FORMATS = {
    "hermes": formats.HERMES,
    "llama3": formats.LLAMA3,
    "mistral": formats.MISTRAL,
    "mistral-args": formats.MISTRAL_ARGS,
}
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def read(chunks, dialect="hermes", checked=False, **expected):
    parser = ReplyParser(
        Expectation(calls=(FORMATS | {"granite": formats.GRANITE})[dialect], names=frozenset("fg"), **expected),
        checked=checked,
    )
    *earlier, last = chunks or [""]
    pieces = [piece for chunk in earlier for piece in parser.feed(chunk)]
    reasoning, text, calls = assemble([*pieces, *parser.feed(last, is_last=True)], str)
    return reasoning, text, [(call.name, call.arguments) for call in calls]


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


@settings(seeded, max_examples=300)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.lists(st.integers(0, 80), max_size=6),
    st.sampled_from(list(FORMATS)),
    st.sampled_from(["never", "maybe", "begun"]),
    st.booleans(),
)
def test_any_chunking_gives_the_same_reasoning_text_and_calls(reply, cuts, dialect, thinking, checked):
    edges = [0, *sorted(cuts), None]
    chunks = [reply[start:end] for start, end in itertools.pairwise(edges)]
    whole = read([reply], dialect, checked, thinking=thinking)
    assert (
        read(chunks, dialect, checked, thinking=thinking) == whole == read(reply, dialect, checked, thinking=thinking)
    )
    if thinking == "never" and not whole[2]:
        assert whole[1] == reply
    assert not checked or all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


values = st.recursive(
    st.integers(-9, 9) | st.sampled_from(FRAGMENTS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "}"]), inner),
    max_leaves=4,
)
calls = st.lists(st.tuples(st.sampled_from("fg"), st.dictionaries(st.just("a"), values)), min_size=1, max_size=3)


@settings(seeded, max_examples=100)
@given(calls, st.sampled_from(list(FORMATS)), st.booleans())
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
    ],
)
def test_loose_spellings_are_calls(dialect, reply, arguments):
    assert read(reply, dialect) == ("", "", [("f", arguments)])


@pytest.mark.parametrize("reply", ['{"name": "Ann", "parameters": {"age": 3}}', 'Say {"name": "f", "parameters": {}}'])
def test_bare_json_is_text_unless_it_begins_the_reply_and_names_a_tool(reply):
    assert read(reply, "llama3") == ("", reply, [])


def test_arguments_are_given_as_they_come():
    parser = ReplyParser(Expectation(calls=formats.HERMES))
    assert parser.feed('<tool_call>{"name": "f", "arguments": {"a": "lo')[-1] == ("arguments", '"a": "lo')


def test_a_checked_call_that_is_cut_off_or_invalid_is_text():
    for reply in ('<tool_call>{"name": "f", "arguments": {"a": ', spelled("hermes", ("f", "{a: 1}"))):
        assert read(reply, checked=True) == ("", reply, [])


def test_without_parallel_calls_only_the_first_is_given():
    assert read(spelled("hermes", ("f", "{}"), ("g", "{}")), parallel=False) == ("", "", [("f", "{}")])


def test_a_thought_that_the_prompt_opened_or_the_limit_cut_is_reasoning():
    assert read("Hm.\n</think>\nYes", thinking="begun") == ("Hm.", "Yes", [])
    assert read("<think>Hm </thi") == ("Hm </thi", "", [])


ANALYSIS, FINAL = "<|channel|>analysis<|message|>Hm.<|end|>", "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("thought", "reply", "reasoning", "text"),
    [
        (formats.GEMMA_THOUGHT, "<|channel>thought\nHm.\n<channel|>Yes", "Hm.", "Yes"),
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
