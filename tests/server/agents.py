"""A conversation with tools through each API's own SDK, as its documentation has it, behind one interface."""

import json
from typing import NamedTuple
from unittest import mock

import anthropic

from tests.server.harness import MODEL, sdk_options
from tests.tiny import EOS_TOKEN_ID

SCHEMAS = {
    "depth": {"type": "object", "properties": {"port": {"enum": ["Cork", "潮"]}}, "required": ["port"]},
    "now": {"type": "object", "properties": {}},
}


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of names with arguments
    reason: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def script(server, text):
    """Have the model say this next. The tokens are returned."""
    tokens = [*server.tokenizer.encode(text), EOS_TOKEN_ID]
    server.backend.say(tokens)
    return tokens


def prompt_of(server, path, body):
    """The text that the model reads for a request."""
    generate = server.server.bridge.generate
    with mock.patch.object(server.server.bridge, "generate", wraps=generate) as spy:
        response = server.fetch(path, body | {"max_tokens": 0, "max_output_tokens": 0})
    assert response.status == 200, response.data
    return server.tokenizer.decode(spy.call_args.args[0][0].prompt, False)


def anthropic_client(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, **sdk_options(anthropic))


class Agent:
    """`system` is a list of texts. `choice` is "required", "none", a tool's name or None."""

    def __init__(self, server, streamed):
        self.client = server.client
        self.streamed = streamed
        self.history = []
        self.open_calls = []

    def tell(self, text, role="user"):
        self.history.append({"role": role, "content": text})


class ChatAgent(Agent):
    called, finished = "tool_calls", "stop"

    def ask(self, system=(), choice=None, **extra):
        fields = {
            "model": MODEL,
            "messages": [*({"role": "system", "content": text} for text in system), *self.history],
            "tools": [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()],
            "tool_choice": {"type": "function", "function": {"name": choice}} if choice in SCHEMAS else choice,
            "max_tokens": 600,
            "extra_body": extra,
        }
        if self.streamed:
            with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                reply = stream.get_final_completion()
        else:
            reply = self.client.chat.completions.create(**fields)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.model_dump())
        self.open_calls = [call.id for call in message.tool_calls or ()]
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        reasoning = getattr(message, "reasoning_content", "")
        return Turn(reasoning, message.content or "", calls, reply.choices[0].finish_reason, *counts)

    def answer(self, result):
        self.history += [{"role": "tool", "tool_call_id": call, "content": result} for call in self.open_calls]


class MessagesAgent(Agent):
    called, finished = "tool_use", "end_turn"

    def __init__(self, server, streamed):
        super().__init__(server, streamed)
        self.client = anthropic_client(server)

    def ask(self, system=(), choice=None, **extra):
        kinds = {None: "auto", "none": "none", "required": "any"}
        fields = {
            "model": MODEL,
            "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
            "messages": self.history,
            "tools": [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()],
            "tool_choice": {"type": kinds[choice]} if choice in kinds else {"type": "tool", "name": choice},
            "thinking": {"type": "adaptive"},
            "max_tokens": 32_000,
            "extra_body": extra,
        }
        if self.streamed:
            with self.client.beta.messages.stream(**fields) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(**fields)
        self.history.append({"role": "assistant", "content": reply.content})
        uses = [block for block in reply.content if block.type == "tool_use"]
        self.open_calls = [block.id for block in uses]
        texts = ["".join(getattr(b, kind) for b in reply.content if b.type == kind) for kind in ("thinking", "text")]
        usage = reply.usage
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens, usage.output_tokens
        return Turn(*texts, [(block.name, block.input) for block in uses], reply.stop_reason, *counts)

    def answer(self, result):
        self.tell([{"type": "tool_result", "tool_use_id": call, "content": result} for call in self.open_calls])


class ResponsesAgent(Agent):
    called = finished = "completed"

    def ask(self, system=(), choice=None, **extra):
        fields = {
            "model": MODEL,
            "instructions": "\n".join(system),
            "input": self.history,
            "tools": [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()],
            "tool_choice": {"type": "function", "name": choice} if choice in SCHEMAS else choice,
            "extra_body": extra,
        }
        if self.streamed:
            with self.client.responses.stream(**fields) as stream:
                reply = stream.get_final_response()
        else:
            reply = self.client.responses.create(**fields)
        self.history += reply.output
        calls = [item for item in reply.output if item.type == "function_call"]
        self.open_calls = [call.call_id for call in calls]
        reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        counts = reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens, reply.usage.output_tokens
        calls = [(call.name, json.loads(call.arguments)) for call in calls]
        return Turn(reasoning, reply.output_text, calls, reply.status, *counts)

    def answer(self, result):
        self.history += [
            {"type": "function_call_output", "call_id": call, "output": result} for call in self.open_calls
        ]


AGENTS = [ChatAgent, MessagesAgent, ResponsesAgent]
