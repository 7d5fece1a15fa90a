"""kvtide cache"""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvtide.settings import ServerSettings
from kvtide.support.endpoint import Endpoint
from kvtide.support.errors import InvalidRequestError, KvtideError
from kvtide.support.files import read_text
from kvtide.support.sizes import format_count

if TYPE_CHECKING:
    from kvtide.kv.tiers.base import Key, Tier

cache = typer.Typer(help="Look after the tiers of the KV cache.", no_args_is_help=True, rich_markup_mode=None)

URLs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TIER]...", help="As for --kv-tier. By default, those of KVTIDE_KV_TIER or --config."),
]
Config = Annotated[str | None, typer.Option(metavar="FILE", help="The server's YAML file of settings.")]
Body = dict[str, Any]

_VERIFY_RECORDS = 16  # in memory at once
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BODY_START = re.compile(r'\s*\{.*"(prompt|messages)"\s*:')
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks


@cache.command("list")
def list_tiers(urls: URLs = None, config: Config = None) -> None:
    """Show what each tier holds, by tenant and by model and format."""
    from kvtide.cli.cache_inventory import describe
    from kvtide.kv.tiers.inventory import take_inventory

    with _open_tiers(urls, config) as tiers:
        for tier in tiers:
            print(*describe(tier.name, take_inventory(tier)), sep="\n")


@cache.command()
def verify(
    urls: URLs = None,
    config: Config = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the damaged blocks.")] = False,
) -> None:
    """Read and check every block. Exits with status 1 if damaged ones remain."""
    num_remaining = 0
    with _open_tiers(urls, config) as tiers:
        for tier in tiers:
            num_checked, damaged = _find_damage(tier)
            print(f"{tier.name}: {format_count(num_checked, 'block')} checked, {len(damaged):,} damaged")
            if delete and damaged:
                tier.delete(damaged)
                print(f"{tier.name}: deleted {format_count(len(damaged), 'block')}")
            else:
                num_remaining += len(damaged)
    if num_remaining:
        raise KvtideError(
            f"found {format_count(num_remaining, 'damaged block')}; a server skips them, and --delete removes them"
        )


@cache.command()
def clear(
    urls: URLs = None,
    config: Config = None,
    models: Annotated[
        list[str] | None, typer.Option("--model", metavar="NAME", help="Only this model's, as `list` names it.")
    ] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", metavar="PAIRS", help="Only this format's: as listed, or a part such as codec=svd."),
    ] = None,
    unknown: Annotated[bool, typer.Option("--unknown", help="Only those whose model cannot be told.")] = False,
) -> None:
    """Delete every tenant's blocks, and nothing that is not kvtide's."""
    model, wanted_format = _one_filter("--model", models), _one_filter("--format", formats)
    if unknown and (model or wanted_format):
        raise KvtideError("--unknown selects blocks without a model or a format; leave out --model and --format")
    with _open_tiers(urls, config) as tiers:
        if unknown or model or wanted_format:
            _clear_some(tiers, model, wanted_format)
        else:
            for tier in tiers:
                print(f"{tier.name}: deleted {format_count(tier.clear(), 'block')}")


@cache.command()
def warm(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="One prompt as plain text, or JSON Lines of completion or chat bodies."),
    ],
    url: Annotated[str, typer.Option("--url", metavar="URL", help="A running server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="KVTIDE_API_KEY", help="The key of the tenant to warm for.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, help="For each document; the server works on it only when idle.")
    ] = 3600,
    role: Annotated[
        str | None, typer.Option(metavar="system|user", help="Each file is the text of such a message in a chat.")
    ] = None,
    system_prompt: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --role user, the system message that comes first.")
    ] = None,
) -> None:
    """Have a running server cache known documents."""
    if role not in (None, "system", "user"):
        raise KvtideError(f"--role must be system or user, not {role!r}")
    if system_prompt and role != "user":
        raise KvtideError("--system-prompt goes before a user's message; add --role user")
    if role:
        before = [{"role": "system", "content": _read(system_prompt)}] if system_prompt else []
        after = [{"role": "user", "content": "?"}] * (role == "system")  # some templates fold it into the first turn
        chats = {file: [*before, {"role": role, "content": _read(file)}, *after] for file in files}
        documents: list[tuple[str, Body]] = [(str(file), {"messages": chat}) for file, chat in chats.items()]
    else:
        documents = [document for file in files for document in _read_documents(file)]
    endpoint, num_refused = Endpoint(url, api_key, timeout), 0
    for origin, body in documents:
        try:
            with endpoint.call("/cache/warm", body) as response:
                counts = json.load(response)
                outcome = f"{format_count(counts['prompt_tokens'], 'token')}, {counts['cached_tokens']:,} cached before"
        except InvalidRequestError as error:  # any other failure would befall the rest too, and ends the run
            outcome, num_refused = f"refused: {error}", num_refused + 1
        print(f"{origin}: {outcome}", flush=True)
    if num_refused:
        raise KvtideError(f"the server refused {num_refused:,} of {format_count(len(documents), 'document')}")


@contextmanager
def _open_tiers(urls: list[str] | None, config: str | None) -> Iterator[list["Tier"]]:
    """All of them before any is changed, so that a slip in the last one costs nothing."""
    from kvtide.kv.tiers import open_tier
    from kvtide.kv.tiers.naming import NAMESPACE
    from kvtide.kv.tiers.url import parse_url

    urls = urls or ServerSettings.resolve({"config": config, "model": "unused"}).kv_tier
    if not urls:
        raise KvtideError("no tier given; name a folder or a URL, or set --config or KVTIDE_KV_TIER")
    stored = {text: url for text in urls if (url := parse_url(text)).scheme != "memory"}
    if not stored:
        raise KvtideError("a memory tier lives inside its server; use GET /v1/cache or POST /reset_prefix_cache")
    for url in stored.values():
        with suppress(PermissionError):  # opening it will say so
            if url.scheme == "file" and not Path(url.path, NAMESPACE).is_dir():
                raise url.error("no server has used this folder; check the path")
    with ExitStack() as stack:
        yield [stack.enter_context(closing(open_tier(text, must_answer=True))) for text in stored]


def _one_filter(flag: str, values: list[str] | None) -> str | None:
    """Ignoring one that is repeated, or empty from a script's unset variable, would delete more than was meant."""
    if values and (len(values) > 1 or not values[0]):
        raise KvtideError(f"{flag} takes one value that is not empty; `kvtide cache list` shows those that there are")
    return values[0] if values else None


def _clear_some(tiers: list["Tier"], model: str | None, wanted_format: str | None) -> None:
    """With neither, the blocks of unknown models. Labels stay, since a running server may still write under them."""
    from kvtide.cli.cache_inventory import choose
    from kvtide.kv.tiers.base import delete_all
    from kvtide.kv.tiers.inventory import take_inventory

    inventories = list(map(take_inventory, tiers))
    labels = choose(inventories, model, wanted_format) if model or wanted_format else {None}
    for tier, inventory in zip(tiers, inventories, strict=True):
        keys = [entry.key for label in labels for entry in inventory.get(label, ())]
        delete_all(tier, keys)
        print(f"{tier.name}: deleted {format_count(len(keys), 'block')}")


def _find_damage(tier: "Tier") -> tuple[int, list["Key"]]:
    from kvtide.kv.tiers.naming import record_name
    from kvtide.kv.tiers.record import RecordError, unpack

    num_checked, damaged = 0, []
    entries = tier.entries()
    while keys := [entry.key for entry in islice(entries, _VERIFY_RECORDS)]:
        for key, record in zip(keys, tier.get(keys), strict=True):
            if record is not None:  # else it has been evicted since
                num_checked += 1
                try:
                    unpack(key, None, record)
                except RecordError as error:
                    print(f"{tier.name}: {record_name(key)}: {error}")
                    damaged.append(key)
    return num_checked, damaged


def _read(file: Path) -> str:
    if not (text := read_text(file)).strip():
        raise KvtideError(f"{file} is empty")
    return text


def _read_documents(file: Path) -> Iterator[tuple[str, Body]]:
    """Each request body, and where it came from."""
    text = _read(file)
    if file.suffix.lower() not in _JSON_SUFFIXES and not _BODY_START.match(text):
        yield str(file), {"prompt": text}
        return
    for line, value in _json_values(file, text):
        for given in value if isinstance(value, list) and value else [value]:
            body = given.get("body", given) if isinstance(given, dict) else given  # as a batch's line has it
            if not isinstance(body, dict) or body.keys().isdisjoint(("prompt", "messages")):
                raise KvtideError(f'{file}, line {line}: expected an object with "prompt" or "messages"')
            yield f"{file}, line {line}", body


def _json_values(file: Path, text: str) -> Iterator[tuple[int, object]]:
    """Each value and its first line. A value may span lines, as it does once an editor has formatted it."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise KvtideError(f"{file}, line {line}: not valid JSON ({error}); write one object a line") from None
        yield line, value
