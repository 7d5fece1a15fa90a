"""A field that changes a reply on one API is honoured or refused on all."""

import json
import re
from pathlib import Path

import pytest

from kvtide.runtime.intake import Intake
from kvtide.server.apis import anthropic, responses
from kvtide.server.apis.anthropic.fields import MessagesFields
from kvtide.server.apis.openai import chat, completions
from kvtide.server.apis.responses.fields import ResponsesFields
from kvtide.server.apis.unsupported import ROUTE_FIELDS, UNSUPPORTED
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError
from tests.server.harness import CHAT, HELLO

APIS = [
    (completions, completions.CompletionFields, {"prompt": "Hi"}),
    (chat, chat.ChatFields, {"messages": HELLO}),
    (anthropic, MessagesFields, {"messages": HELLO, "max_tokens": 9}),
    (responses, ResponsesFields, {"input": "Hi"}),
]
HARMLESS = {"metadata", "include", "stream_options", "prompt_cache_options"}


@pytest.fixture
def service(server):
    return Service(server.runtime, server.runtime.settings, server.server.bridge, Intake(server.runtime))


def test_each_field_that_only_some_routes_read_is_listed():
    names = [set(fields.model_fields) for _, fields, _ in APIS]
    assert set.union(*names) - set.intersection(*names) - HARMLESS == ROUTE_FIELDS.keys()


def test_a_field_that_a_route_does_not_read_is_refused_unless_its_value_is_neutral():
    for _, fields, good in APIS:
        for name, neutral in (ROUTE_FIELDS | UNSUPPORTED).items():
            if name in fields.model_fields.keys() | fields.passed_over:
                continue
            outer, _, inner = name.partition(".")
            odd, *others = [good | {outer: {inner: value} if inner else value} for value in (7, None, *neutral)]
            with pytest.raises(InvalidRequestError, match=f"^{name} is not supported") as caught:
                fields.read(odd)
            assert (caught.value.field, caught.value.code) == (name, "unsupported_parameter")
            for body in others:
                fields.read(body)


def test_a_completion_takes_the_switches_of_a_chat_template():
    body = {"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}
    assert completions.CompletionFields.read(body).prompt == ["Hi"]


def test_the_reference_lists_what_is_refused():
    text = (Path(__file__).parents[2] / "docs/reference/api.md").read_text()
    section = text.partition("### Fields that get a 400")[2].partition("\n#")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    assert set(re.findall("`(.+?)`", "".join(rows))) == ROUTE_FIELDS.keys() | UNSUPPORTED.keys()


@pytest.mark.parametrize(
    ("fields", "same"),
    [
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"thinking": {"type": "enabled", "budget_tokens": 2}}, {"enable_thinking": True, "thinking_token_budget": 2}),
        ({"reasoning": {"max_tokens": 2}}, {"enable_thinking": True, "thinking_token_budget": 2}),
        ({"reasoning": {"exclude": True}}, {"include_reasoning": False}),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
        ({"reasoning_effort": "low"}, {"enable_thinking": True, "output_config": {"effort": "low"}}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ({"output_config": {"format": {"type": "json_schema", "schema": {}}}}, {"guided_json": {}}),
        ({"max_tokens": 3}, {"max_tokens": 3, "max_completion_tokens": 3, "max_output_tokens": 3}),
    ],
)
def test_each_api_honours_the_others_names(service, fields, same):
    def asked(api, body):
        turn = api.translate(service, json.loads(json.dumps(body)), "").turn
        return turn.request.params, turn.chat.variables

    for api, _, good in APIS[1:]:
        assert asked(api, good | fields) == asked(api, good | same)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/responses/resp_1/input_items", None, 404, "does not serve GET /v1/responses/resp_1/input_items"),
        ("/v1/responses/compact", {}, 405, "does not serve POST /v1/responses/compact"),
        ("/v1/v1/models", None, 404, "base URL"),
        (CHAT, {"messages": HELLO, "kv_cache": {"stor": False}}, 400, "kv_cache.stor is not a known field"),
    ],
)
def test_what_is_not_served_is_named(server, path, body, status, words):
    assert words in server.refusal(path, body, status)["message"]
