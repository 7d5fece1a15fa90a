"""Gives a command one flag for each setting."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from kvtide.settings import Settings, flag
from kvtide.support.sizes import format_size

Command = Callable[..., None]
_LISTS = ("--served-model-name", "--api-key")


def takes_settings(command: Command) -> Command:
    """Replace the command's first parameter, annotated with a Settings class, by MODEL, --config and the flags.

    Flags reach the settings as text, so that they are read exactly as variables and config keys are.
    """
    first, *own = inspect.signature(command).parameters.values()
    settings: type[Settings] = first.annotation
    # MODEL may be left to a variable or the file, unless an argument follows it.
    needs_model = any(parameter.default is Parameter.empty for parameter in own)
    model_info = typer.Argument(metavar="MODEL", help=settings.model_fields["model"].description, show_default=False)
    config_info = typer.Option(
        metavar="FILE", help="A YAML file of settings. Flags beat KVTIDE_* variables, which beat the file."
    )
    model = _parameter("model", str, model_info, Parameter.empty if needs_model else None)
    added = [_parameter("config", str, config_info)]
    added += [_option(name, field) for name, field in settings.model_fields.items() if name != "model"]

    @functools.wraps(command)
    def run(**values: object) -> None:
        arguments = {parameter.name: values.pop(parameter.name) for parameter in own}
        command(settings.resolve(values, as_flags=True), **arguments)

    parameters = [model, *(parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in own), *added]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def repeat_lists(arguments: Sequence[str]) -> list[str]:
    """vLLM writes `serve MODEL --served-model-name a b`. Only once MODEL is given can a loose word not be the model."""
    if len(arguments) < 2 or arguments[0] != "serve" or arguments[1].startswith("-"):
        return list(arguments)
    repeated: list[str] = []
    for word in arguments:
        if len(repeated) > 2 and repeated[-2].replace("_", "-") in _LISTS and not word.startswith("-"):
            repeated.append(repeated[-2])
        repeated.append(word)
    return repeated


def _parameter(name: str, kind: Any, info: object, default: object = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind | None, info])


def _option(name: str, field: FieldInfo) -> Parameter:
    text = field.description or ""
    if field.annotation is bool:
        switch = f"{flag(name)}/{flag('no_' + name)}"
        text += " On by default." if field.default else ""
        return _parameter(name, bool, typer.Option(switch, help=text, show_default=False))
    metavar = "SIZE" if name.endswith("_bytes") else "|".join(_spellings(field.annotation))
    if field.default not in (None, []):
        text += f" Default: {format_size(field.default) if metavar == 'SIZE' else field.default}."
    kind = list[str] if get_origin(field.annotation) is list else str
    return _parameter(name, kind, typer.Option(flag(name), metavar=metavar, help=text, show_default=False))


def _spellings(annotation: object) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif arguments := get_args(annotation):  # Annotated, Optional or list
        yield from _spellings(arguments[0])
    else:
        yield "N" if annotation is int else "TEXT"
