"""OpenAI's custom tools take free text. Models know only functions, so each is a function of one string."""

import orjson

from kvtide.text.chat.conversation import Call, Tool


def custom_tool(name: str, description: str | None, syntax: str | None = None, definition: str | None = None) -> Tool:
    """The model is told the grammar of the text, if it has one, but is not held to it."""
    text = {"type": "string"}
    if definition:
        text["description"] = f"Must match this {'regex' if syntax == 'regex' else 'Lark grammar'}:\n{definition}"
    return Tool(name, description, {"type": "object", "properties": {"input": text}, "required": ["input"]})


def custom_call(call_id: str, name: str, text: str) -> Call:
    return Call(call_id, name, {"input": text})


def custom_input(arguments: str) -> str:
    """A model may give the one argument another name. Whatever else it wrote is passed on as it stands."""
    try:
        given = orjson.loads(arguments)
    except orjson.JSONDecodeError:
        return arguments
    match given:
        case {"input": str(text)}:
            return text
        case dict() if len(given) == 1 and isinstance(only := next(iter(given.values())), str):
            return only
    return arguments
