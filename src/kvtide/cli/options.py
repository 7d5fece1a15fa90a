"""Gives a command one flag for each setting."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from inspect import Parameter
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from kvtide.settings import Check, Settings, flag
from kvtide.support.sizes import format_size

Command = Callable[..., None]
# A topic runs from its first setting to the next topic's, in the order of their declaration.
_TOPICS = {
    "model": "Model",
    "backend": "Compute",
    "kv_cache_dtype": "KV cache",
    "kv_overflow": "Contexts larger than the pool",
    "max_num_seqs": "Batching",
    "max_n": "Limits",
    "host": "Server",
    "replicas": "Replicas",
    "max_waiting_requests": "Limits",
}


class TopicalHelp(TyperCommand):
    """Typer itself groups flags only in its boxed help, whose columns cut long flags short."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        topics: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            topic = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
            topics.setdefault(topic, []).extend(filter(None, [parameter.get_help_record(ctx)]))
        for topic in filter(topics.get, topics):
            with formatter.section(topic):
                formatter.write_dl(topics[topic])


def takes_only(*names: str) -> Callable[[Command], Command]:
    """As `takes_settings`, with flags for these settings alone: another would be accepted and then ignored."""
    return lambda command: takes_settings(command, names)


def takes_settings(
    command: Command, names: Sequence[str] = (), checks: Callable[[], Iterable[Check]] = tuple
) -> Command:
    """Replace the command's first parameter, annotated with a Settings class, by MODEL, --config and the flags.

    Flags reach the settings as text, so that they are read exactly as variables and config keys are. `checks` is
    called only when the command runs, since its imports are slow.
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
    topic = ""
    for name, field in settings.model_fields.items():
        topic = _TOPICS.get(name, topic)
        if name != "model" and (name in names or not names):
            added.append(_option(name, field, topic))

    @functools.wraps(command)
    def run(**values: object) -> None:
        arguments = {parameter.name: values.pop(parameter.name) for parameter in own}
        command(settings.resolve(values, as_flags=True, checks=checks()), **arguments)

    parameters = [model, *(parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in own), *added]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, kind: Any, info: object, default: object = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind | None, info])


def _option(name: str, field: FieldInfo, topic: str) -> Parameter:
    text, spelling = field.description or "", flag(name)
    kind: object = list[str] if get_origin(field.annotation) is list else str
    metavar = "SIZE" if name.endswith("_bytes") else "|".join(_spellings(field.annotation))
    if get_origin(field.annotation) is dict:
        metavar = "JSON"
    elif field.annotation is bool:
        kind, spelling, metavar = bool, f"{spelling}/{flag('no_' + name)}", ""
        text += " On by default." if field.default else ""
    elif field.default not in (None, [], ""):
        text += f" Default: {format_size(field.default) if metavar == 'SIZE' else field.default}."
    info = typer.Option(spelling, metavar=metavar, help=text, show_default=False, rich_help_panel=topic)
    return _parameter(name, kind, info)


def _spellings(annotation: object) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif arguments := get_args(annotation):  # Annotated, Optional or list
        yield from _spellings(arguments[0])
    else:
        yield "N" if annotation is int else "TEXT"
