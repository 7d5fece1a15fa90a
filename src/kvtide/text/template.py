"""Chat templates: Jinja from the checkpoint, run in a sandbox with the helpers that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvtide.support.errors import InvalidRequestError, KvtideError
from kvtide.support.files import read_text

Message = Mapping[str, Any]

# Appended to a message to find where it ends. The space shows whether the template trims.
_END_MARK = "KVTIDE_MESSAGE_ENDS_HERE "


def read_template(given: str) -> str:
    """`given` is a path or the template itself."""
    return given if "{{" in given or "{%" in given else read_text(Path(given))


def find_template(folder: Path, config: Mapping[str, Any], name: str) -> str | None:
    """A checkpoint may have several, each with a name."""
    file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
    if (folder / file).exists():
        return read_text(folder / file)
    source = config.get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict))
        source = next((entry.get("template") for entry in named if entry.get("name") == name), None)
    elif name != "default":
        return None
    return source if isinstance(source, str) else None


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens, raise_exception=_refuse, strftime_now=_format_now, tools=None, documents=None
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise KvtideError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "pass a working one with --chat-template"
            ) from error

    def render(self, messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables, messages=[*messages], add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(f"the chat template refused these messages: {error}", "messages") from error

    def render_unfinished(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Render up to the end of the last message's content, so that the model goes on writing it."""
        *history, last = messages
        content = last.get("content") or ""
        if not isinstance(content, str):
            raise InvalidRequestError("to be continued, the last message's content must be a string", "messages")
        marked = self.render([*history, {**last, "content": content + _END_MARK}], False, variables)
        text, mark, rest = marked.rpartition(_END_MARK.rstrip())
        if not mark:
            raise InvalidRequestError(
                "the chat template leaves out the last message, so it cannot be continued", "continue_final_message"
            )
        return text if rest.startswith(" ") else text.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
