"""kvtide cache list and clear, by model and format"""

import shutil
from dataclasses import replace

import pytest

from kvtide.kv.offload.transfers.writer import RECHECK_SECONDS
from kvtide.kv.tiers.base import tenant_id
from kvtide.kv.tiers.inventory import take_inventory
from kvtide.kv.tiers.labels import Label
from kvtide.kv.tiers.record import pack
from tests.engine.fake import text
from tests.kv.rig import Rig, Store
from tests.kv.test_real_tiers import ask_once
from tests.tiers.items import chain, held

KINDS = ["file", "redis", "s3"]
LABELS = {
    "raw": Label("org/big", "quantization=none,codec=raw"),
    "svd": Label("org/big", "quantization=int8,codec=svd"),
    "other": Label("org/big-2", "quantization=none,codec=raw"),
    "old": None,
}
NOTE = f"label1-{LABELS['raw'].id.hex()}"


def store(tier, label, count=1):
    label_id = label and label.id
    items = [one._replace(parts=pack(one.key, "raw", bytes(448), label_id)) for one in chain(label, count)]
    tier.put(items)
    if label:
        label.write(tier)
    return items


@pytest.fixture
def shared(request, opened, url_of):
    """A tier with all of LABELS, its URL, and a function that names those of which it has lost a block."""
    tier = opened(url := url_of(getattr(request, "param", "file")))
    items = {name: store(tier, label, count) for count, (name, label) in enumerate(LABELS.items(), 1)}
    return tier, url, lambda: {name for name in items if not all(held(tier, items[name]))}


@pytest.mark.parametrize("shared", KINDS, indirect=True)
def test_each_tier_is_listed_and_cleared_by_model_and_format(cache, shared):
    tier, url, lost = shared
    tier.put([chain("empty", 1)[0]._replace(parts=[])])
    assert cache("list", url)[1].splitlines() == [
        f"{tier.name}: 11 blocks, 5.0 KiB",
        f"  tenant {tenant_id('a').hex()}: 11 blocks, 5.0 KiB",
        "  model org/big: 3 blocks, 1.5 KiB",
        "    format quantization=int8,codec=svd: 2 blocks, 1.0 KiB",
        "    format quantization=none,codec=raw: 1 block, 512 B",
        "  model org/big-2: 3 blocks, 1.5 KiB",
        "    format quantization=none,codec=raw: 3 blocks, 1.5 KiB",
        "  unknown model: 5 blocks, 2.0 KiB",
    ]
    assert cache("clear", url, "--model", "org/big") == (0, f"{tier.name}: deleted 3 blocks\n")
    assert (lost(), tier.usage()) == ({"raw", "svd"}, (8, 7 * 512))


@pytest.mark.parametrize(
    ("flags", "deleted"),
    [
        (["--model", "org/big-2"], {"other"}),
        (["--format", "codec=raw"], {"raw", "other"}),
        (["--format", "codec=svd, quantization=int8"], {"svd"}),
        (["--model", "org/big", "--format", "quantization=none,codec=raw"], {"raw"}),
        (["--unknown"], {"old"}),
    ],
)
def test_a_filter_deletes_its_blocks_and_no_others(cache, shared, flags, deleted):
    _, url, lost = shared
    assert (cache("clear", url, *flags)[0], lost()) == (0, deleted)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--model", "big"], "The models are: org/big; org/big-2. Only --unknown"),
        (["--model", "unknown"], "nothing was deleted"),
        (["--model", "*"], "nothing was deleted"),
        (["--format", "raw"], "The formats are: quantization=int8,codec=svd; quantization=none,codec=raw."),
        (["--format", "codec=svd,quantization=none"], "nothing was deleted"),
        (["--format", ","], "nothing was deleted"),
        (["--model", "org/big-2", "--format", "codec=svd"], "The formats are: quantization=none,codec=raw."),
        (["--model", ""], "not empty"),
        (["--format", ""], "not empty"),
        (["--format", "codec=svd", "--format", "quantization=none"], "takes one value"),
        (["--unknown", "--model", "org/big"], "leave out --model"),
    ],
)
def test_a_slip_in_a_filter_deletes_nothing(cache, shared, flags, reason):
    _, url, lost = shared
    status, output = cache("clear", url, *flags)
    assert (status, reason in output, lost()) == (1, True, set())


def test_a_model_need_not_be_in_every_tier(cache, shared, opened, tmp_path):
    _, url, lost = shared
    opened(str(tmp_path / "empty"))
    assert (cache("clear", tmp_path / "empty", url, "--model", "org/big-2")[0], lost()) == (0, {"other"})


@pytest.mark.parametrize(
    "note",
    [b"", b"\xff", b"[]", b"{}", b"[" * 10**5, b'{"model": "org/big-2", "format": "codec=raw"}'],
    ids=lambda note: repr(note[:9]),
)
def test_blocks_whose_label_is_damaged_are_of_an_unknown_model(cache, shared, note):
    tier, url, lost = shared
    tier.write_note(NOTE, note)
    assert "unknown model: 5 blocks" in cache("list", url)[1]
    assert (cache("clear", url, "--format", "codec=raw")[0], lost()) == (0, {"other"})


def test_a_label_is_stored_as_documented(shared):
    note = shared[0].read_note("label1-2c34477366b49b0b")
    assert note == b'{"model": "org/big", "format": "quantization=none,codec=raw"}'


@pytest.mark.parametrize(
    ("name", "shown"),
    [("a\x1b[2J\n\u202e", r"a\x1b[2J\n\u202e"), ("\udcff", r"\udcff"), ("a\\n", r"a\\n"), ("modèle 2", "modèle 2")],
    ids=["controls", "not UTF-8", "backslash", "plain"],
)
def test_a_name_is_printed_safely_and_selects_as_it_is_printed(cache, shared, name, shown):
    tier, url, _ = shared
    items = store(tier, Label(name, f"codec={name}")) + store(tier, replace(LABELS["raw"], model="a\n"))
    assert f"  model {shown}: 1 block, 512 B\n    format codec={shown}: " in cache("list", url)[1]
    assert shown in cache("clear", url, "--model", "typo")[1]
    assert (cache("clear", url, "--model", shown)[0], held(tier, items)) == (0, [False, True])


def test_a_writer_renews_a_lost_label_but_not_with_every_batch():
    rig = Rig(tier := Store())
    rig.offloader.connectors[0].label = LABELS["raw"]
    rig.ask(text(200))
    assert tier.calls["put"] > tier.calls["write_note"] == 1
    tier.write_note(NOTE, b"")
    assert list(take_inventory(tier)) == [None]
    rig.now += RECHECK_SECONDS
    rig.ask(text(200))
    assert list(take_inventory(tier)) == [LABELS["raw"]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_served_model_is_cleared_without_its_files_and_another_still_hits(
    cache, url_of, kind, tiny_model, tmp_path, monkeypatch, patient
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model, "gone")
    url = url_of(kind)
    ask_once(tiny_model, url, threads=1)
    ask_once("gone/", url_of(kind, codec="sparse"), quantization="int8", threads=1)
    ask_once("gone", url, prompt=text(650), kv_cache_dtype="int8", kv_retention="window", kv_budget=512, threads=1)
    shutil.rmtree("gone")
    listing = cache("list", url)[1]
    assert f"model {tmp_path / 'gone'}: " in listing and "unknown model" not in listing
    assert "format quantization=int8,kv-cache-dtype=auto,codec=sparse,quality=5,id=" in listing
    assert "format quantization=none,kv-cache-dtype=int8,codec=raw,id=" in listing
    assert cache("clear", url, "--model", "./gone")[0] == 0
    assert ": 8 blocks checked, 0 damaged" in cache("verify", url)[1]
    assert ask_once(tiny_model, url, threads=1)[0] == 256
