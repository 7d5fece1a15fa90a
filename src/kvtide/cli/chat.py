"""kvtide chat"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Self

import typer

from kvtide.cli.options import takes_settings
from kvtide.settings import Check, Settings, flag
from kvtide.support.endpoint import Endpoint
from kvtide.support.errors import KvtideError

_LOCAL_URL = "http://127.0.0.1:8000"
_TEMPERATURE = 0.6  # small models ramble at 1
_NO_MODEL = "\0"


class _ChatSettings(Settings):
    @classmethod
    def resolve(cls, given: Mapping[str, object], *, as_flags: bool = False, checks: Iterable[Check] = ()) -> Self:
        if given.get("model") is not None:
            return super().resolve(given, as_flags=as_flags, checks=checks)
        for name in (name for name, value in given.items() if value is not None):
            raise KvtideError(f"{flag(name)} is for loading a model; name one, or give the flag to `kvtide serve`")
        return cls(model=_NO_MODEL)


@takes_settings
def chat(
    settings: _ChatSettings,
    url: Annotated[
        str | None, typer.Option(metavar="URL", help=f"A running server. Without MODEL, the default is {_LOCAL_URL}.")
    ] = None,
    api_key: Annotated[str, typer.Option(metavar="KEY", envvar="KVTIDE_API_KEY", help="The server's key.")] = "",
    system_prompt: Annotated[str, typer.Option(metavar="TEXT", help="The conversation's system message.")] = "",
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The most tokens in a reply.")] = 1024,
    temperature: Annotated[
        float | None,
        typer.Option(metavar="T", help="0 always takes the likeliest token. By default, a loaded model's, or 0.6."),
    ] = None,
) -> None:
    """Chat in the terminal, with a model or a running server."""
    from kvtide.cli.repl import converse
    from kvtide.cli.repl.models import LocalModel, RemoteModel
    from kvtide.sampling_params import SamplingParams

    params = SamplingParams(max_tokens=max_tokens, temperature=_TEMPERATURE if temperature is None else temperature)
    if url or settings.model == _NO_MODEL:
        endpoint = Endpoint(url or _LOCAL_URL, api_key.partition(",")[0])
        name = endpoint.first_model() if settings.model == _NO_MODEL else settings.model
        converse(RemoteModel(endpoint, name, params), system_prompt)
        return

    from kvtide.llm import LLM

    with LLM(settings) as llm:
        if temperature is not None or llm.get_default_sampling_params().temperature == SamplingParams.temperature:
            temperature = params.temperature
        params = llm.get_default_sampling_params(max_tokens=max_tokens, temperature=temperature)
        converse(LocalModel(llm, settings.model, params), system_prompt)
