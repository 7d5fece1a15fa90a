"""Every field and variant in the request types of the installed SDKs is honoured, refused, or listed here as harmless.

Each is tried with made-up values. It is honoured if they change what the engine is asked for. So a field that a new SDK
brings fails this test only if the server ignores it, and then somebody must decide whether that is right.
"""

import re
import types
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Literal, NotRequired, Required, TypedDict, Union, get_args, get_origin

import orjson
import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chats
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from kvtide.runtime.intake import Intake
from kvtide.server.apis import anthropic as messages_api
from kvtide.server.apis import responses as responses_api
from kvtide.server.apis.openai import chat as chat_api
from kvtide.server.apis.openai import completions as completions_api
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError
from tests.server.harness import MODEL

# By the reason. A path names a variant by its type or role, in brackets, and * stands for anything.
HARMLESS = {
    "bookkeeping, billing and routing": """
        user metadata safety_identifier service_tier speed inference_geo billing_policy diagnostics user_profile_id
        workspace_id betas access_programs storage_routing server_timeout_minutes resumption[disabled] fallback*
        stream_options.include_obfuscation""",
    "every prompt is cached": "*cache_control prompt_cache_* *.prompt_cache_breakpoint",
    "only for speed": "prediction *.eager_input_streaming",
    "it shapes the reply and not the engine's work, and is tested there": """
        echo stream_options.include_usage thinking*.display""",
    "hints, which a template has no place for": """
        text.verbosity reasoning.summary reasoning.generate_summary output_config.task_budget *.phase *.output_schema
        *.async *.max_characters""",
    "they would shorten a history, and one that is too long gets a 400": "context_management truncation",
    "tools that run at OpenAI or Anthropic are left out, with what only concerns them": """
        *[web_search] *[web_search_2*] *[web_search_preview] *[web_fetch_2*] *[code_execution_2*] *[advisor_2*]
        *[tool_search_tool_bm25*] *[tool_search_tool_regex*] *[mcp_toolset*] *[mcp_tool_reference]
        *[mcp_tool_listing] *[mcp] *[file_search]
        *[code_interpreter] *[image_generation] *[clock] *[programmatic_tool_calling] *.environment[container_*]
        *[tool_search].description *[tool_search].parameters max_tool_calls""",
    "the model reads a note in place of a picture or the like": """
        *[image].* *[image_url].* *[input_image].* *[input_audio].* *[input_file].* *[file].* *[input_video_reference].*
        *.source[base64] *.source[url] *.source[file] *.media_type messages[assistant].audio image
        input[image_generation_call].result input*[computer] input*[computer_use_preview] input*[video_read]""",
    "of an earlier turn: what only its provider could read, or how it was delivered": """
        *.citations *.annotations *].logprobs *.encrypted_* *.signature *.fingerprint *[redacted_thinking] *[fallback]
        *.block_binding *.caller *.toolset_name *.server_name input[*].id input[*].status
        input[tool_search_*].execution *safety_checks.id input[shell_call_output].max_output_length
        input[reasoning].summary messages[user].content[thinking]""",
    "a schema's label: the reply is held to every schema, and the model is shown none": """
        *[json_schema]*.name *[json_schema]*.description *[json_schema]*.strict""",
    "it says what is so anyway": """
        function_call response_format[text] *.format[text] thinking[disabled] *.definition*.defer_loading
        input*.defer_loading *.reference[namespace] *.remove[namespace]
        *.tool_changes[tool_addition].tool[tool_reference]""",
    "a named tool is called once": "tool_choice[tool].disable_parallel_tool_use",
}
# What an object needs, beyond its required fields, before the others can matter.
BESIDE = {
    "compaction": {"content": "f"},
    "system": {"content": "f"},
    "document": {"source": {"type": "text", "data": "f"}},
    "function_call_output": {"name": "f"},
    "JSONSchema": {"schema": {"type": "object"}},
}
# All that a history may not hold, since it would end a chat for good. None of these can come to be in one.
REFUSED_HISTORY = """
    messages[user].content[tool_use] messages[assistant].content[tool_result] *[item_reference] *[item_reference].*
    *.definition[computer*] *.definition[browser*]"""

ASKED = {"role": "user", "content": "Hi"}
THOUGHT = {"type": "reasoning", "content": "Hm"}
ABSENT = object()


def unwrap(hint):
    while get_origin(hint) in (Required, NotRequired, Annotated):
        hint = get_args(hint)[0]
    return hint


def variants(hint):
    if get_origin(hint := unwrap(hint)) in (Union, types.UnionType):
        return [one for option in get_args(hint) for one in variants(option)]
    is_reply = hasattr(hint, "model_fields")  # the SDK takes its own replies too, and sends them as these
    return [] if hint is type(None) or is_reply else [hint]


@cache
def fields_of(kind):
    return get_type_hints(kind, include_extras=True)


def element_of(hint):
    origin = get_origin(hint)
    return get_args(hint)[0] if origin not in (None, Literal) and not issubclass(origin, Mapping) else None


def tag_of(kind):
    for name in ("role", "type") if "type" not in fields_of(kind) else ("type",):
        if name in fields_of(kind) and get_origin(literal := variants(fields_of(kind)[name])[0]) is Literal:
            return name, get_args(literal)[0]
    return None, None


def is_constant(hint):
    return get_origin(hint := unwrap(hint)) is Literal and len(get_args(hint)) == 1


def least(kind):
    """An object with only what it must have."""
    hints, (name, tag) = fields_of(kind), tag_of(kind)
    needed = {key: samples(hint)[0] for key, hint in hints.items() if get_origin(hint) is Required}
    return needed | ({name: tag} if name else {}) | BESIDE.get(tag or kind.__name__, {})


def samples(hint):
    """Values of a type. Every made-up request has tools named f and g."""
    found = []
    for one in variants(hint):
        if is_typeddict(one):
            found.append(least(one))
        elif get_origin(one) is Literal:
            found += get_args(one)[:8]
        elif element := element_of(one):
            found += [[value] for value in samples(element)]
        else:
            simple = {str: ["f", "g"], bool: [False, True], int: [1, 2], float: [0.25, 0.5]}
            found += simple.get(one, [{"type": "object"}, {"type": "object", "name": "f", "required": ["f"]}])
    return found


class Walk:
    def __init__(self, service, translate, base):
        self._service, self._translate, self._base = service, translate, base
        self._seen = set()
        self._outcomes = {}
        self.ignored, self.refused, self.honoured = [], [], []

    def outcome(self, fields):
        """All that the engine is asked for, or None if the request is refused."""
        data = orjson.dumps(self._base(fields))
        if data not in self._outcomes:
            try:
                job = self._translate(self._service, orjson.loads(data), "")
            except InvalidRequestError:
                self._outcomes[data] = None
            else:
                asked = [(one.prompt, one.params, one.leaves_text) for one in job.requests]
                chat = job.turn and job.turn.chat
                self._outcomes[data] = repr((asked, job.streamed, job.constraint, chat))
        return self._outcomes[data]

    def fields(self, kind, path, place):
        """`place` puts an object of this kind into a request."""
        given = least(kind) if path else {}
        for name, hint in fields_of(kind).items():
            if name == tag_of(kind)[0] or (get_origin(hint) is Required and is_constant(hint)):
                continue

            def put(value, name=name):
                return place(given if value is ABSENT else given | {name: value})

            self.value(hint, f"{path}.{name}".lstrip("."), put)

    def value(self, hint, path, put):
        if is_harmless(path):
            return
        plain = [one for one in variants(hint) if not is_typeddict(one) and not self._holds_objects(one)]
        if plain:
            self._judge(path, [put(value) for one in plain for value in samples(one)], put(ABSENT))
        for one in variants(hint):
            if is_typeddict(one):
                self._variant(one, path, put)
            elif self._holds_objects(one):
                for kind in filter(is_typeddict, variants(element_of(one))):
                    self._variant(kind, path, lambda value: put([] if value is ABSENT else [value]))

    def _variant(self, kind, path, put):
        name, tag = tag_of(kind)
        path += f"[{tag}]" if name else ""
        if is_harmless(path):
            return
        if (outcome := self.outcome(put(least(kind)))) is None:
            self.refused.append(path)
        elif (kind, path.rpartition(".")[2]) not in self._seen:
            self._seen.add((kind, path.rpartition(".")[2]))
            num_ignored, num_heeded = len(self.ignored), len(self.honoured) + len(self.refused)
            self.fields(kind, path, put)
            is_needed = self.outcome(put(ABSENT)) is None or put(ABSENT) == put(least(kind))
            if len(self.honoured) + len(self.refused) == num_heeded and not is_needed:
                if outcome != self.outcome(put(ABSENT)):
                    self.honoured.append(path)
                elif len(self.ignored) > num_ignored or len(fields_of(kind)) == bool(name):
                    self.ignored[num_ignored:] = [path]

    def _judge(self, path, requests, without):
        outcomes = [self.outcome(request) for request in requests]
        if None in outcomes:
            self.refused.append(path)
        else:
            (self.honoured if len({*outcomes, self.outcome(without)}) > 1 else self.ignored).append(path)

    def _holds_objects(self, hint):
        return bool(element_of(hint)) and any(map(is_typeddict, variants(element_of(hint))))


@cache
def pattern_of(text):
    return re.compile("|".join(re.escape(pattern).replace(r"\*", ".*") for pattern in text.split()))


def is_harmless(path):
    return any(pattern_of(text).fullmatch(path) for text in HARMLESS.values())


def conversation(field, tools, thought=(), **more):
    """What is tried goes into the middle of a chat, and beside the tools that it may name."""

    def base(fields):
        tried = fields.get(field, [])
        history = (
            [ASKED, *thought, {"role": "assistant", "content": "Yes?"}, *tried, ASKED]
            if isinstance(tried, list)
            else tried
        )
        return {"model": MODEL, "tools": tools, **more} | fields | {field: history}

    return base


MESSAGES = conversation("messages", [{"name": name} for name in "fg"], max_tokens=9)
APIS = {
    "completions": (
        completions.CompletionCreateParamsStreaming,
        completions_api,
        lambda fields: {"prompt": "a"} | fields,
    ),
    "chat": (
        chats.CompletionCreateParamsStreaming,
        chat_api,
        conversation("messages", [{"function": {"name": name}} for name in "fg"]),
    ),
    "responses": (
        responses.ResponseCreateParamsStreaming,
        responses_api,
        conversation("input", [{"type": "function", "name": name} for name in "fg"], [THOUGHT]),
    ),
    "messages": (messages.MessageCreateParamsStreaming, messages_api, MESSAGES),
    "beta-messages": (beta_messages.MessageCreateParamsStreaming, messages_api, MESSAGES),
}


def walk_through(server, request, module, base):
    service = Service(server.runtime, server.runtime.settings, server.server.bridge, Intake(server.runtime))
    walk = Walk(service, module.translate, base)
    walk.fields(request, "", lambda fields: fields)
    return walk


@pytest.mark.parametrize("api", APIS)
def test_each_field_and_variant_is_honoured_harmless_or_refused(server, api):
    walk = walk_through(server, *APIS[api])
    assert not walk.ignored, "honour these, refuse them, or list them in HARMLESS"
    endings = [path for path in walk.refused if path.startswith(("messages", "input"))]
    assert not [path for path in endings if not pattern_of(REFUSED_HISTORY).fullmatch(path)]
    assert len(walk.honoured) >= 10


def test_a_new_field_is_found_only_if_it_is_ignored(server):
    class NextYear(TypedDict, total=False):
        tide: int
        top_k: int
        suffix: str

    walk = walk_through(server, NextYear, *APIS["completions"][1:])
    assert (walk.ignored, walk.honoured, walk.refused) == (["tide"], ["top_k"], ["suffix"])
