import json

import jsonschema
import pytest
from transformers import AutoTokenizer

from kvtide.contract.layout import BLOCK_TOKENS
from tests.dialects import TEMPLATES, spelled, with_markers
from tests.server.agents import AGENTS, SCHEMAS, ChatAgent, script
from tests.server.harness import CHAT, HELLO, events, serving
from tests.tiny import PROSE, make_checkpoint

TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    plain = make_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)
    return with_markers(plain, tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="module", params=list(TEMPLATES))
def dialect(request):
    return request.param


@pytest.fixture(scope="module")
def family_server(model, dialect):
    with serving(model, chat_template=TEMPLATES[dialect], kv_cache_memory_bytes="16MiB") as running:
        yield running


@pytest.fixture
def server(family_server):
    yield family_server
    family_server.backend.edit = None


def test_the_format_is_read_from_the_template(server, dialect):
    assert f'"tool_call_format":"{dialect.removesuffix("-args")}"' in server.fetch("/tokenizer_info").data.decode()


def agent_for(dialect, shift):
    """Each test meets every dialect and every API, and the three together meet every pair of them."""
    return AGENTS[(list(TEMPLATES).index(dialect) + shift) % len(AGENTS)]


def test_two_calls_with_reasoning_and_text_read_alike_whole_and_streamed(server, dialect):
    kind = agent_for(dialect, 0)
    for streamed in (False, True):
        agent = kind(server, streamed)
        agent.tell("How deep?")
        calls = spelled(dialect, ("depth", '{"port":"潮"}'), ("now", "{}"))
        text = "" if dialect == "llama3" else "I will look."
        tokens = script(server, f"<think>\nHm.\n</think>\n\n{text}{calls}")
        turn = agent.ask()
        assert turn[:4] == ("Hm.", text, [("depth", {"port": "潮"}), ("now", {})], agent.called)
        assert (turn.output_tokens, len(set(agent.open_calls))) == (len(tokens), 2)
        agent.answer("7 m")
        script(server, "Seven metres.")
        assert agent.ask()[:4] == ("", "Seven metres.", [], agent.finished)


def test_a_calls_id_and_name_come_once_and_each_delta_has_its_index(server, dialect):
    script(server, spelled(dialect, ("depth", '{"port": "Cork"}'), ("now", "{}")))
    choices = [event["choices"][0] for event in events(server.fetch(CHAT, chat(stream=True)).data)]
    deltas = [call for choice in choices for call in choice["delta"].get("tool_calls", ())]
    assert [(call["index"], call["function"]["name"]) for call in deltas if "id" in call] == [(0, "depth"), (1, "now")]
    assert sum("name" in call["function"] for call in deltas) == 2
    assert "".join(call["function"]["arguments"] for call in deltas if call["index"] == 1) == "{}"
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["tool_calls"]


def chat(**fields):
    return {"messages": HELLO, "tools": TOOLS} | fields


def test_a_random_model_makes_the_calls_that_are_demanded(server, dialect):
    kind = agent_for(dialect, 1)
    for seed, choice in enumerate(["depth", "now", "required"]):
        agent = kind(server, streamed=seed == 0)
        agent.tell("Hi")
        turn = agent.ask(choice=choice, seed=seed, chat_template_kwargs={"enable_thinking": False})
        assert (turn.text, turn.reason) == ("", agent.called)
        assert turn.calls
        assert choice == "required" or [name for name, _ in turn.calls] == [choice]
        for name, arguments in turn.calls:
            jsonschema.validate(arguments, SCHEMAS[name] | {"additionalProperties": False})


def test_a_strict_tool_leaves_text_free_and_holds_a_call_to_its_schema(server, dialect):
    tools = [{"type": "function", "function": {"name": "depth", "parameters": SCHEMAS["depth"], "strict": True}}]
    fields = {"tools": tools, "parallel_tool_calls": False, "max_tokens": 200}
    script(server, "No need.")
    assert server.chat(**fields).choices[0].message.content == "No need."
    opener = {"llama3": "<|python_tag|>", "hermes": "<tool_call>", "generic": "<tool_call>"}.get(
        dialect, "[TOOL_CALLS]"
    )
    server.backend.say(server.tokenizer.encode(opener))
    [call] = server.chat(**fields).choices[0].message.tool_calls
    assert call.function.arguments in ('{"port": "Cork"}', '{"port": "潮"}')


def test_with_the_choice_none_the_opener_is_banned_or_the_tools_are_not_shown(server, dialect):
    reply = server.chat(tools=TOOLS, tool_choice="none", logit_bias=dict.fromkeys(map(str, range(508, 515)), 100))
    if dialect == "llama3":
        assert reply.usage.prompt_tokens == server.chat().usage.prompt_tokens
    else:
        opener = "[TOOL_CALLS]" if "mistral" in dialect else "<tool_call>"
        bias = {str(server.tokenizer.added_ids[opener]): 100}
        reply = server.chat(tools=TOOLS, tool_choice="none", logit_bias=bias, skip_special_tokens=False)
        assert opener not in reply.choices[0].message.content
        assert reply.usage.prompt_tokens == server.chat(tools=TOOLS).usage.prompt_tokens


def test_a_botched_call_in_the_history_does_not_end_the_conversation(server):
    call = {"id": "1", "type": "function", "function": {"name": "depth", "arguments": '{"port": '}}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": ""},
    ]
    assert server.fetch(CHAT, chat(messages=messages, max_tokens=1)).status == 200


def test_each_of_ten_turns_computes_only_what_is_new(server, dialect):
    """The model spells its calls otherwise than the template, the billing line changes, and reminders are put in."""
    kind = agent_for(dialect, 2)
    agent, before = kind(server, streamed=kind is ChatAgent), None
    num_finished = sum(server.stats.finished.values())
    agent.tell(f"Sound the ports, {kind.__name__}.")
    for number in range(10):
        is_question = number == 5
        words = PROSE.replace('"', "").replace("\n", " ")[150 * number :][:190].strip()
        script(server, words if is_question else spelled(dialect, ("depth", f'{{ "port":"{words}","n":{number}}}')))
        turn = agent.ask([f"x-anthropic-billing-header: cch={number};", "You sound ports."])
        assert bool(turn.calls) != is_question
        if before:
            new = turn.prompt_tokens - before.prompt_tokens - before.output_tokens
            assert turn.prompt_tokens - turn.cached_tokens <= new + 2 * BLOCK_TOKENS, number
            assert before.output_tokens > 3 * BLOCK_TOKENS or not before.calls  # so computing a call again would show
        agent.tell("And the next?") if is_question else agent.answer(f"{number} fathoms")
        agent.tell(f"Reminder {number}", "system")
        before = turn
    assert sum(server.stats.finished.values()) == num_finished + 10  # what the server computes ahead is no request


@pytest.mark.parametrize("dialect", ["hermes"], indirect=True)
def test_a_history_from_which_the_template_drops_reasoning_is_cached_while_idle(server):
    agent = ChatAgent(server, streamed=False)
    agent.tell("Think first.")
    script(server, f"<think>\n{PROSE[:200].strip()}\n</think>\n\n{PROSE[200:500].strip()}")
    agent.ask()
    server.wait_until_idle()
    agent.tell("Go on.")
    script(server, "No.")
    turn = agent.ask()
    assert turn.prompt_tokens - turn.cached_tokens < 2 * BLOCK_TOKENS


@pytest.mark.parametrize("dialect", ["hermes", "llama3", "mistral"], indirect=True)
def test_the_prompt_is_the_one_that_transformers_makes(server, model, dialect):
    def conversation(arguments):
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "depth", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "7"}
        return [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, result]

    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(
        conversation({"port": "潮"}), TOOLS, chat_template=TEMPLATES[dialect], add_generation_prompt=True
    )
    reply = server.fetch("/tokenize", chat(messages=conversation('{"port":"\\u6f6e"}')))
    assert json.loads(reply.data)["tokens"] == expected["input_ids"]
