"""Chat templates that behave as those of the model families do, in short, and checkpoints that have their tokens."""

import json
import shutil

import tokenizers

# As Qwen3: it keeps reasoning only since the last question.
HERMES = """
{%- set ns = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.question = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\\n<tools>' + tools | tojson + '</tools><|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.reasoning_content and loop.index0 > ns.question %}
        {{- '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}
        {{- '\\n' if m.content or not loop.first else '' }}
        {{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{%- endif %}
"""
LLAMA3 = """
{%- if tools is not none %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if 'tool_calls' in m %}
        {%- if m.tool_calls | length != 1 %}{{ raise_exception('only one call at once') }}{% endif %}
        {%- set call = m.tool_calls[0].function %}
        {{- '{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}' }}
    {%- else %}
        {{- m.content | trim }}
    {%- endif %}
    {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""
_MISTRAL = """
{%- set ns = namespace(turn=0) %}
{%- if tools %}{{ '[AVAILABLE_TOOLS]' + tools | tojson }}{% endif %}
{%- for m in messages %}
    {%- if not (m.role == 'tool' or m.tool_calls or (m.role == 'system' and loop.first)) %}
        {%- if m.role != ('user', 'assistant')[ns.turn % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}
        {%- set ns.turn = ns.turn + 1 %}
    {%- endif %}
    {%- if m.tool_calls %}
        CALLS
        {{- '<|im_end|>' }}
    {%- elif m.role == 'tool' %}
        {%- if m.tool_call_id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}
        {{- '[RESULT]' + m.content + m.tool_call_id + '[/RESULT]' }}
    {%- else %}
        {{- m.content + '<|im_end|>' if m.role == 'assistant' else '[INST]' + m.content + '[/INST]' }}
    {%- endif %}
{%- endfor %}
"""
MISTRAL = _MISTRAL.replace(
    "CALLS",
    """{{- '[TOOL_CALLS] [' }}
    {%- for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}{{ ']' if loop.last else ', ' }}{% endfor %}""",
)
MISTRAL_ARGS = _MISTRAL.replace(
    "CALLS",
    "{%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}",
)
TEMPLATES = {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL, "mistral-args": MISTRAL_ARGS, "generic": None}

# As Qwen3.5: it demands a question, opens a reply's reasoning itself, and keeps that only since the last question.
THINKING = """
{%- set ns = namespace(question=-1) %}
{%- for m in messages if m.role == 'user' and not m.content.startswith('<tool_response>') %}
    {%- set ns.question = m %}
{%- endfor %}
{%- if ns.question == -1 %}{{ raise_exception('no question') }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' and ns.question is none %}
        {{- '<think>\\n' + m.get('reasoning_content', '') + '\\n</think>\\n\\n' }}
    {%- elif m is sameas ns.question %}{% set ns.question = none %}
    {%- endif %}
    {{- m.content | trim + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}
"""
# As Gemma 3: the system text begins the first question.
FOLDED = """
{%- set lead = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if lead else 0:] %}
    {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}
    {{- '<|im_start|>' + loop.cycle('user', 'model') + '\\n' + lead * loop.first + m.content | trim + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>model\\n' }}{% endif %}
"""
# As Gemma 4: a new reply begins with an empty thought, unless it may think.
CHANNELS = """
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content | trim + '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' + ('' if enable_thinking else '<|channel>thought\\n<channel|>') }}
{%- endif %}
"""
# As gpt-oss: the model itself says whether it reasons or answers.
HARMONY = """{# Reasoning, behind <|channel|>analysis<|message|>, is left out. #}
{%- for m in messages %}
    {{- '<|start|>' + m.role + '<|channel|>final' * (m.role == 'assistant') + '<|message|>' + m.content + '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}
"""
CHANNEL_TOKENS = ["<|channel>", "<channel|>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>"]

_SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
_ORDINARY = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


def with_markers(model, folder, special=_SPECIAL):
    """A copy of a tiny checkpoint, whose last tokens have become the markers of other families."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    described = json.loads((folder / "tokenizer.json").read_text())
    bpe, count = described["model"], len(special + _ORDINARY)
    bpe["vocab"] = {piece: token for piece, token in bpe["vocab"].items() if token < len(bpe["vocab"]) - count}
    bpe["merges"] = bpe["merges"][:-count]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(_ORDINARY)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def spelled(dialect, *calls):
    """Calls, each a name and its arguments as text, as a model of that family writes them."""
    objects = [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in calls]
    if dialect == "llama3":
        return "<|python_tag|>" + "; ".join(text.replace('"arguments"', '"parameters"', 1) for text in objects)
    if dialect == "mistral":
        return f"[TOOL_CALLS] [{', '.join(objects)}]"
    if dialect == "mistral-args":
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)
