import json
import os
import re
import signal
from concurrent.futures import Future
from typing import Literal

import openai
import psutil
import pytest
from pydantic import BaseModel, Field

from kvtide.engine.guide import Masker
from tests.server.agents import anthropic_client
from tests.server.harness import CHAT, COMPLETIONS, HELLO, MODEL, serving, wait_until


class Mark(BaseModel):
    side: Literal["port", "starboard"]
    depth: int = Field(ge=0, le=99)


class Chart(BaseModel):
    name: str = Field(max_length=6)
    marks: list[Mark] = Field(min_length=1, max_length=2)


def test_each_sdk_parses_a_random_models_reply_by_a_schema_with_definitions(server):
    seed = {"model": MODEL, "extra_body": {"seed": 1}}
    chat = server.client.chat.completions.parse(messages=HELLO, response_format=Chart, n=3, **seed)
    assert len({choice.message.parsed.model_dump_json() for choice in chat.choices}) == 3
    assert isinstance(server.client.responses.parse(input="Hi", text_format=Chart, **seed).output_parsed, Chart)

    class Side(BaseModel):  # this SDK moves bounds from the schema into its descriptions
        side: Literal["port", "starboard"]

    reply = anthropic_client(server).messages.parse(messages=HELLO, max_tokens=99, output_format=Side, **seed)
    assert isinstance(reply.parsed_output, Side)


def test_json_object_is_an_object(server):
    bias = {str(server.tokenizer.encode(text)[0]): 6 for text in '"}'}
    reply = server.chat(response_format={"type": "json_object"}, logit_bias=bias, max_tokens=500, temperature=1, seed=2)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}/潮[a-c]"}}, r"[0-9]{3}/潮[a-c]"),
        ({"structured_outputs": {"choice": ["ebb", 'a "b"\n', "<|im_end|>"]}}, r'ebb|a "b"\n|<\|im_end\|>'),
        ({"structured_outputs": {"grammar": 'start: "(" start? ")" | "x"'}}, r"\(*x?\)*"),
        ({"guided_grammar": 'start: %json {"type": "string", "format": "path", "maxLength": 0}'}, '""'),
        ({"guided_grammar": 'root ::= "a" [0-1]'}, "a[01]"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"guided_choice": ["<think>a"]}, "<think>a"),
    ],
)
def test_every_sample_meets_its_constraint_on_both_routes(server, fields, pattern):
    fields = fields | {"n": 4, "temperature": 1, "seed": 5, "max_tokens": 200}
    texts = [choice.text for choice in server.complete(["a", "b"], **fields).choices]
    texts += [choice.message.content for choice in server.chat(**fields).choices]
    assert len(texts) == 12
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_a_constraint_changes_no_answer_beside_it_and_survives_preemption(tiny_model):
    digits = {"guided_regex": "[0-9]{150}", "max_tokens": 200}
    with serving(tiny_model, kv_cache_memory_bytes="64KiB") as server:  # eight blocks
        alone = [server.complete(prompt, **digits).choices[0].text for prompt in "ab"]
        assert [choice.text for choice in server.complete(["a", "b"], **digits).choices] == alone
        assert server.stats.preemptions


def test_a_slow_mask_delays_only_its_own_sample(server, monkeypatch):
    late = Future()
    follow = Masker.follow

    def follow_late(masker, guide, *rest):
        advance = guide.advance
        guide.advance = lambda *given: (late.result(), advance(*given))[1]
        follow(masker, guide, *rest)

    monkeypatch.setattr(Masker, "follow", follow_late)
    try:
        held = server.complete(guided_regex="[ab]{3}", stream=True)
        first = next(held)
        assert server.complete(max_tokens=20).usage.completion_tokens == 20
    finally:
        late.set_result(None)
    assert re.fullmatch("[ab]{3}", "".join(chunk.choices[0].text for chunk in [first, *held]))


def test_a_reply_goes_on_when_the_grammar_process_is_killed(tiny_model):
    others = set(psutil.Process().children())
    with serving(tiny_model) as server:
        fields = {"guided_regex": "[0-9]{4}-[a-z]{9}", "max_tokens": 50}
        expected = server.complete(**fields).choices[0].text
        [worker] = [child for child in set(psutil.Process().children()) - others if "grammar" in str(child.cmdline())]
        server.backend.allow(3)
        stream = server.complete(**fields, stream=True)
        wait_until(server.backend.is_holding)
        os.kill(worker.pid, signal.SIGKILL)
        server.backend.allow()
        assert "".join(chunk.choices[0].text for chunk in stream) == expected


def test_a_grammar_that_no_text_meets_or_that_nests_without_end_says_so(server):
    for regex, cause in ((r"[^\s\S]", "no text can meet it"), ("(" * 9000 + ")" * 9000, "nest")):
        assert cause in server.refusal(COMPLETIONS, {"prompt": "a", "guided_regex": regex})["message"]


def test_a_sample_that_its_grammar_cannot_follow_fails_aloud(server):
    server.backend.say(server.tokenizer.encode("x"))
    with pytest.raises(openai.APIError, match="guided_regex"):
        list(server.complete(guided_regex="[0-9]{5}", stream=True))
    server.wait_until_idle()
    server.backend.say(server.tokenizer.encode("x"))
    assert server.refusal(COMPLETIONS, {"prompt": "a", "guided_regex": "[0-9]{5}"})["param"] == "guided_regex"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "tide"}, "tide"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"enum": ["a" * 2**20]}, "characters"),
    ],
)
def test_an_unsupported_schema_is_refused_by_each_api_before_any_stream(server, schema, cause):
    form = {"type": "json_schema", "schema": schema}
    chat = {"messages": HELLO, "stream": True, "max_tokens": 5}
    for path, body, field in (
        (CHAT, chat | {"response_format": {"type": "json_schema", "json_schema": form}}, "response_format"),
        ("/v1/responses", {"input": "Hi", "stream": True, "text": {"format": form}}, "text.format"),
    ):
        error = server.refusal(path, body)
        assert (error["param"], cause in error["message"]) == (field, True), error
    response = server.fetch("/v1/messages", chat | {"output_config": {"format": form}})
    assert response.status == 400
    assert re.match(rf"output_config\.format .*{cause}", json.loads(response.data)["error"]["message"])


SHORT = {"type": "string", "maxLength": 3}


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "array", "uniqueItems": True, "maxItems": 0},
        SHORT | {"pattern": r"^(?!\.)[a-z.]+$"},
        SHORT | {"minLength": 4},
        SHORT | {"$ref": "#/$defs/Missing"},
        {"$ref": "#/$defs/Word"},
        {"type": "tide", "enum": [1]},
        {"type": "object", "properties": {"a": "string"}, "additionalProperties": False, "maxProperties": 0},
        {"type": "object", "maxProperties": 0, "patternProperties": {"(?<=a)b": SHORT}},
    ],
)
def test_a_keyword_that_no_grammar_takes_is_refused_only_in_a_strict_tool(server, odd):
    properties = {"pattern": {"const": 7}, "odd": odd, "last": {"const": 8}}
    words = {"Word": SHORT | {"pattern": r"(a)\1"}}
    schema = {"type": "object", "properties": properties, "required": ["pattern", "odd", "last"]}
    schema |= {"$defs": words} if odd.get("$ref") == "#/$defs/Word" else {}
    body = {"messages": HELLO, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    loose, strict = ([{"function": {"name": "f", "parameters": schema, "strict": flag}}] for flag in (False, True))
    [call] = server.chat(**body, tools=loose).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) | {"odd": None} == {"pattern": 7, "odd": None, "last": 8}
    assert server.refusal(CHAT, body | {"tools": strict})["param"] == "tools"


def test_an_unknown_format_is_a_note_and_a_known_one_holds(server):
    properties = {"format": SHORT | {"format": "file-path"}, "day": {"type": "string", "format": "date"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    called = server.chat(tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=300)
    answered = server.complete(guided_json=schema, max_tokens=300)
    for text in (called.choices[0].message.tool_calls[0].function.arguments, answered.choices[0].text):
        assert re.fullmatch(r"\d{4}-\d\d-\d\d", json.loads(text)["day"])


@pytest.mark.parametrize(
    ("fields", "begun", "rest"),
    [
        ({"guided_regex": "ebb and flow"}, "ebb a", "nd flow"),
        ({"guided_choice": ["潮 ebb", "flow"]}, "<think>Hm.</think>\n\n潮", " ebb"),
        ({"guided_choice": ["ebb"]}, "ebb", ""),
        ({"guided_json": {"enum": [{"n": 7}]}}, '{"n":', r"\s*7\s*}"),
    ],
)
def test_a_begun_reply_counts_towards_its_constraint(server, fields, begun, rest):
    body = {"messages": [*HELLO, {"role": "assistant", "content": begun}], "max_tokens": 99, **fields}
    body["continue_final_message"] = True
    for choice in server.chat(**body, n=2, temperature=1).choices:
        assert re.fullmatch(rest, choice.message.content)
    body["messages"][-1]["content"] = "Well,"
    assert "begins with the last message" in server.refusal(CHAT, body)["message"]


def test_a_required_call_follows_a_begun_text(server):
    messages, tools = [*HELLO, {"role": "assistant", "content": "Well,"}], [{"function": {"name": "f"}}]
    fields = {"tools": tools, "tool_choice": {"type": "function", "name": "f"}, "continue_final_message": True}
    assert server.chat(messages, **fields, max_tokens=99).choices[0].message.tool_calls[0].function.name == "f"


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        ({"guided_regex": "a", "min_tokens": 3}, "min_tokens"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp"),
        ({"tools": [{"function": {"name": "f"}}] * 2}, "tools"),
        ({"tools": [{"function": {"name": ""}}]}, "tools[0].function.name"),
        ({"tools": [{"function": {"name": "f"}}], "tool_choice": {"type": "function", "name": "g"}}, "tool_choice"),
    ],
)
def test_demands_that_cannot_be_met_are_refused(server, fields, field):
    assert server.refusal(CHAT, {"messages": HELLO} | fields)["param"] == field
