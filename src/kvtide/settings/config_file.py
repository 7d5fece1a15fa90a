"""The file that --config names."""

import re
from collections.abc import Collection
from pathlib import Path

import yaml

from kvtide.settings.given import Given, read_switch, with_key
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_text

CONFIG_VERSION = "1"


class _OtherVersionError(KvtideError):
    """No other line of such a file can be judged."""


def read_config(
    path: Path, faults: list[str], *, switches: Collection[str], scalars: Collection[str]
) -> dict[str, Given]:
    """By name, known or not. A wrong line goes to `faults`. `scalars` are the names that take no JSON."""
    found: dict[str, Given] = {}
    lines: dict[str, int] = {}

    def read(key: yaml.Node, node: yaml.Node) -> None:
        line = key.start_mark.line + 1
        head, dot, inner = str(key.value).strip().partition(".")
        name, origin = head.lower().lstrip("-").replace("-", "_"), f"{path}, line {line}: {key.value}"
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        is_flat = all(isinstance(item, yaml.ScalarNode) for item in items)
        if not isinstance(key, yaml.ScalarNode) or (name in scalars and not is_flat):
            raise KvtideError(f"{path}, line {line}: settings do not nest; write `name: value` lines")
        value = _as_text(node) if is_flat and not dot else _as_json(node, origin)
        if name.startswith("no_") and name[3:] in switches:
            name = name[3:]
            if (is_on := read_switch(value)) is not None:  # another value is refused later, with the rest
                value = not is_on
        if (full_name := name + dot + inner) in lines or (not dot and name in found):
            earlier = lines.get(full_name) or next(at for known, at in lines.items() if known.startswith(f"{name}."))
            raise KvtideError(f"{origin} is already set on line {earlier}; keep one of them")
        lines[full_name] = line
        if name == "version" and value != CONFIG_VERSION:
            raise _OtherVersionError(f"{path} has version {value!r}, but this kvtide reads version {CONFIG_VERSION}")
        if name != "version":
            whole = found[name].value if name in found else None
            found[name] = Given(with_key(whole, inner, value, origin) if dot else value, origin)

    # The version first, since another may have other keys.
    for key, node in sorted(_read_yaml(path), key=lambda entry: str(entry[0].value).lower() != "version"):
        try:
            read(key, node)
        except _OtherVersionError:
            raise
        except KvtideError as error:
            faults.append(str(error))
    return found


def _as_text(node: yaml.Node) -> object:
    """Values stay text, or YAML would read the revision 0123 as the number 83."""
    if isinstance(node, yaml.SequenceNode):
        return [*map(_as_text, node.value)]
    return None if node.tag.endswith(":null") else node.value


def _as_json(node: yaml.Node, origin: str) -> object:
    try:
        return yaml.SafeLoader("").construct_document(node)
    except (yaml.YAMLError, ValueError):
        raise KvtideError(f"{origin} must hold only what JSON can") from None


def _read_yaml(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    text = re.sub(r"(?m)^([\w-]+):\xa0", r"\1: ", read_text(path))  # a no-break space, pasted from a web page
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, and a problem may quote a word of it: either may be a key.
        problem = re.sub(r" '[\w!-][^' ]+'", "", error.problem or "")
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise KvtideError(f"{path}{line}: not valid YAML ({problem})") from None
    except yaml.YAMLError:
        raise KvtideError(f"{path} holds control characters; save it as plain text") from None
    if root is None or root.tag.endswith(":null"):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise KvtideError(f"{path} must hold lines such as `max-model-len: 4096`")
    return list(root.value)
