"""Reads the words after `serve` and `run-batch` as vLLM's parser does, which takes more forms than Typer's."""

import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, get_origin

from kvtide.cli.options import TopicalHelp
from kvtide.settings import ServerSettings
from kvtide.settings.given import flag, read_switch, with_key
from kvtide.settings.vllm_flags import FLAGS, SHORT_FORMS
from kvtide.support.errors import KvtideError

_FIELDS = ServerSettings.model_fields
_TAKES: dict[str, str] = {name: theirs.takes for name, theirs in FLAGS.items()} | {"config": "one"}
_TAKES |= {name: "nothing" if each.annotation is bool else "one" for name, each in _FIELDS.items()}
_REPEATING = {name for name, each in _FIELDS.items() if get_origin(each.annotation) is list}
_LISTS = ("served_model_name", "api_key")


@dataclass
class LaunchLine:
    flags: dict[str, Any] = field(default_factory=dict)  # by name, known or not
    rest: list[str] = field(default_factory=list)  # MODEL and --help
    own: list[str] = field(default_factory=list)  # the command's options that are no settings, with their values


class ServeCommand(TopicalHelp):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        line = read_launch_line(args, [word for each in self.params if each.name not in _TAKES for word in each.opts])
        rest = super().parse_args(ctx, [*line.own, *line.rest])
        for name in line.flags.keys() & (_FIELDS.keys() - ctx.params.keys()):
            line.flags[name] = KvtideError(f"{flag(name)} is only for `kvtide serve`; leave it out")
        ctx.params.update(line.flags)
        return rest

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KvtideError as error:
            # An unknown or malformed flag has a status of its own.
            if ctx.params.keys() - _TAKES.keys() - {each.name for each in self.params}:
                ctx.fail(str(error))
            raise


def read_launch_line(arguments: Sequence[str], own: Collection[str] = ()) -> LaunchLine:
    line, words = LaunchLine(), deque(arguments)
    has_model_flag = any(word.partition("=")[0] == "--model" for word in arguments)
    while words:
        word = words.popleft()
        if word == "--":
            line.rest += [word, *words]
            break
        if word.partition("=")[0].replace("_", "-") in own:
            line.own += [word, words.popleft()] if words and "=" not in word else [word]
            continue
        if not _is_flag(word) or word.partition("=")[0] in ("-h", "--help"):
            line.rest.append("--help" if _is_flag(word) else word)
            continue
        try:
            _read_flag(word, words, line, has_model_flag)
        except KvtideError as error:  # the settings list it with all other faults
            line.flags[str(error)] = error
    return line


def _read_flag(word: str, words: deque[str], line: LaunchLine, has_model_flag: bool) -> None:
    written, equals, attached = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
    head, dot, path = written.partition(".")
    name, is_negated = _find(head)
    if name not in _TAKES or _TAKES[name] == "many":
        values = [attached] if equals else _take_values(words)
        line.flags[name] = values
        return
    if _TAKES[name] == "nothing":
        has_value = not equals and words and words[0].lower() in ("true", "false")
        is_on = read_switch(words.popleft() if has_value else attached if equals else True)
        if is_on is None or dot:
            raise KvtideError(f"{flag(name)} is a switch; give it alone, or as --no-{flag(name)[2:]}")
        line.flags[name] = is_on != is_negated
        return
    if not equals and (not words or words[0].startswith("--") or words[0] in SHORT_FORMS):
        if name == "hf_token":  # alone, it asks for the saved token, which is the default
            return
        raise KvtideError(f"{written} needs a value")
    value = attached if equals else words.popleft()
    if dot:
        line.flags[name] = with_key(line.flags.get(name), path, value, written)
    elif name == "model":
        line.rest.append(value)
    elif name in _REPEATING:
        # Only once MODEL is given can a loose word not be the model.
        more = _take_values(words) if name in _LISTS and (line.rest or has_model_flag) else []
        line.flags[name] = [*line.flags.get(name, ()), value, *more]
    elif isinstance(line.flags.get(name), dict):
        raise KvtideError(f"{written} would replace the keys that were set before it; put it first")
    else:
        line.flags[name] = value


def _find(written: str) -> tuple[str, bool]:
    """The flag's name, and whether it is a switch with `no-` before it."""
    if not written.startswith("--"):
        return SHORT_FORMS.get(written, written), False
    name = written[2:].replace("-", "_")
    if name.startswith("no_") and _TAKES.get(name[3:]) == "nothing":
        return name[3:], True
    # vLLM takes any unique beginning, and recipes have --tensor-parallel. Half a word is more likely a slip.
    longer = [known for known in _TAKES if known.startswith(f"{name}_")]
    return longer[0] if name not in _TAKES and len(longer) == 1 else name, False


def _is_flag(word: str) -> bool:
    return re.match(r"-[^\d.]", word) is not None


def _take_values(words: deque[str]) -> list[str]:
    values = []
    while words and not _is_flag(words[0]):
        values.append(words.popleft())
    return values
