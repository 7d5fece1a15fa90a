"""Chat templates that behave as those of the model families do, in short, and checkpoints that have their tokens."""

import json
import os
import re
import shutil
from pathlib import Path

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
# As gpt-oss: the model itself says whether it reasons, answers or calls. A message has one call.
HARMONY = """
{%- if tools %}<|start|>system<|message|>Reasoning: {{ reasoning_effort }} {{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}
    {%- if m.tool_calls %}
        {%- set call = m.tool_calls[0].function %}
        {%- if m.content and m.thinking %}{{ raise_exception('one or the other') }}{% endif %}
        {%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
        {{- '<|start|>assistant to=functions.' + call.name + '<|channel|>commentary json<|message|>' }}
        {{- call.arguments | tojson + '<|im_end|>' }}
    {%- else %}
        {{- '<|start|>' + m.role + '<|channel|>final' * (m.role == 'assistant') }}
        {{- '<|message|>' + m.content + '<|end|>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}
"""
CHANNEL_TOKENS = ["<|channel>", "<channel|>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>"]

_TURNS = """
{%- for t in tools or () %}{{ t.function.name + ': ' + t.function.description + '\\n' }}{% endfor %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' + m.content }}
    {%- for call in m.tool_calls %}{% set name, arguments = call.function.name, call.function.arguments %}
        CALL
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""
_CALLS = {
    "qwen3-coder": """{{- '\\n<tool_call>\\n<function=' + name + '>\\n' }}
        {%- for k, v in arguments.items() %}
            {{- '<parameter=' + k + '>\\n' + (v | tojson if v is mapping else v | string) + '\\n</parameter>\\n' }}
        {%- endfor %}{{ '</function>\\n</tool_call>' }}""",
    "glm": """{{- '<tool_call>' + name }}
        {%- for k, v in arguments.items() %}
            {{- '<arg_key>' + k + '</arg_key><arg_value>' + (v if v is string else v | tojson) + '</arg_value>' }}
        {%- endfor %}</tool_call>""",
    "cdata": """<function name="{{ name }}">
        {%- for k, v in arguments.items() %}
            {%- set text = v if v is string else v | tojson %}
            {{- '<param name="' + k + '">' + ('<![CDATA[' + text + ']]>' if '<' in text else text) + '</param>' }}
        {%- endfor %}</function>""",
    "elements": """{%- macro show(k, v) %}]~[<{{ k }}>
            {%- if v is mapping %}{% for key in v %}{{ show(key, v[key]) }}{% endfor %}
            {%- elif v is string %}{{ v }}
            {%- elif v is sequence %}{% for one in v %}{{ show('item', one) }}{% endfor %}
            {%- else %}{{ v | tojson }}{% endif %}]~[</{{ k }}>
        {%- endmacro %}{{ ']~[<calls>\\n' * loop.first }}]~[<invoke name="{{ name }}">
        {%- for k in arguments %}{{ show(k, arguments[k]) }}{% endfor %}
        {{- ']~[</invoke>\\n' + ']~[</calls>' * loop.last }}""",
    "lines": """{{- '<calls>\\n' * loop.first + call.function | tojson + '\\n' + '</calls>' * loop.last }}""",
    "pythonic": """{{- '[' if loop.first else ', ' }}{{ name }}(
        {%- for k, v in arguments.items() %}{{ k }}={{ ([v] | string)[1:-1] }}
            {{- '' if loop.last else ', ' }}
        {%- endfor %}){{ ']' * loop.last }}""",
    "gemma4": """{%- macro show(v) %}
            {%- if v is string %}<|"|>{{ v }}<|"|>
            {%- elif v is mapping %}{{ '{' }}
                {%- for k in v %}{{ k }}:{{ show(v[k]) }}{{ ',' * (not loop.last) }}{% endfor %}}
            {%- elif v is sequence %}[{% for one in v %}{{ show(one) }}{{ ',' * (not loop.last) }}{% endfor %}]
            {%- else %}{{ v | tojson }}{% endif %}
        {%- endmacro %}<|tool_call>call:{{ name }}{{ show(arguments) }}<tool_call|>""",
    "deepseek": """{{- '<¦calls¦>' * loop.first + '<¦call¦>function<¦sep¦>' + name + '\\n```json\\n' + arguments }}
        {{- '\\n```<¦call_end¦>' + ('<¦calls_end¦>' if loop.last else '\\n') }}""",
    "dsml": """{{- '<¦DSML¦calls>\\n' * loop.first + '<¦DSML¦invoke name="' + name + '">\\n' }}
        {%- for k, v in arguments.items() %}
            {{- '<¦DSML¦parameter name="' + k + '" string="' + (v is string) | tojson + '">' }}
            {{- (v if v is string else v | tojson) + '</¦DSML¦parameter>\\n' }}
        {%- endfor %}{{ '</¦DSML¦invoke>\\n' + '</¦DSML¦calls>' * loop.last }}""",
}
# As Muse: a reply is a series of messages, each to someone, and a call names its tool twice.
_ADDRESSED = """
{{- tools | tojson if tools }}
{%- for m in messages %}{% set head = '<|start|>' + m.role + ' to=' %}
    {%- if m.reasoning_content %}{{ head + 'self<|message|>' + m.reasoning_content + '<|eom|>' }}{% endif %}
    {%- if m.content or not m.tool_calls %}
        {{- head + ('all<|message|>' + m.content + '<|eom|>' if m.tool_calls else 'user<|message|>' + m.content) }}
    {%- endif %}
    {%- for call in m.tool_calls %}
        {{- head + call.function.name + '<|message|><invoke name="' + call.function.name + '">' }}
        {{- call.function.arguments | tojson + '</invoke>' + '<|eom|>' * (not loop.last) }}
    {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}
"""
# As Inkling: the model itself begins each message, and ends the last one too.
_SERIES = """
{{- tools | tojson if tools }}
{%- for m in messages %}{% set head = '<|' + m.role + '|>' if m.role != 'assistant' else '<|model|>' %}
    {%- if m.reasoning_content %}{{ head + '<|musing|>' + m.reasoning_content + '<|end|>' }}{% endif %}
    {{- head + '<|text|>' + m.content + '<|end|>' }}
    {%- for call in m.tool_calls %}{{ head + call.function.name + '<|json|>' + call.function | tojson }}<|end|>
    {%- endfor %}{{ '<|im_end|>' if m.role == 'assistant' }}
{%- endfor %}
"""
# As Kimi K3: words between two tokens name the parts of a reply.
_WORDS = """
{{- tools | tojson if tools }}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' %}<|open|>think<|sep|>{{ m.reasoning_content }}<|close|>think<|sep|>{% endif %}
    {{- '<|open|>say<|sep|>' + m.content + '<|close|>say<|sep|>' }}
    {%- for call in m.tool_calls %}<|open|>call<|sep|>{{ call.function | tojson }}<|close|>call<|sep|>{% endfor %}
    {{- '<|close|>turn<|sep|><|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<|open|>think<|sep|>' }}{% endif %}
"""
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# One for each kind of format. Those of LFM2 and Granite show tools, and leave calls to the message's text.
FORMATS = {name: _TURNS.replace("CALL", call.replace("¦", _BAR)) for name, call in _CALLS.items()} | {
    **{name: source for name, source in TEMPLATES.items() if source},
    "harmony": HARMONY,
    # As MiniMax M3: a reply without reasoning has only the closer.
    "closing": HERMES.replace("think>", "own:think>").replace(
        "{%- endif %}\n    {{- m.content }}",
        "{%- elif m.role == 'assistant' %}</own:think>{% endif %}{{ m.content }}",
    ),
    "addressed": _ADDRESSED,
    "series": _SERIES,
    "words": _WORDS,
    "unsafe": _TURNS.replace("CALL", "{{ [].append(name) }}<|tool_calls_section_begin|>"),  # the sandbox refuses it
    "lfm2": "{{ 'List of tools: ' if tools }}" + _TURNS.replace("CALL", ""),
    "granite": "{{ 'Respond with <|tool_call|> and a list. ' if tools }}" + _TURNS.replace("CALL", ""),
}
# The same tests take published templates: KVTIDE_TEST_TEMPLATES names a folder of .jinja files.
_FOLDER = os.environ.get("KVTIDE_TEST_TEMPLATES")
PUBLISHED = {path.name: path.read_text() for path in sorted(Path(_FOLDER).glob("*.jinja"))} if _FOLDER else {}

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


def with_template(model, folder, source):
    """A copy of a tiny checkpoint with this template, and special tokens for the tags that have them in its family."""
    tags = re.findall(rf"{_BAR}DSML{_BAR}|<[|{_BAR}](?!DSML)[^<>\s{{]+>|<\w+\|>|\[/?[A-Z_]{{4,}}\]", source)
    with_markers(model, folder, sorted({*tags, "<|python_tag|>"} - {"<|im_start|>", "<|im_end|>", "<|endoftext|>"}))
    (folder / "chat_template.jinja").write_text(source)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "bos_token": "<|endoftext|>"}))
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
