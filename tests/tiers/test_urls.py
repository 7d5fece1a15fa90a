import sys
import traceback

import pytest

from kvtide.kv.tiers import open_tier
from kvtide.kv.tiers.url import parse_url
from kvtide.support.errors import KvtideError

S3 = "s3://key:hunter2@bucket/prefix?endpoint=http://127.0.0.1:1"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    "form", ["my kv", "./my kv/", "~/my kv", "{}/my kv", "file://{}/my%20kv", " FILE://localhost{}/my kv"]
)
def test_a_folder_has_many_spellings(opened, tmp_path, form):
    tier = opened(form.format(tmp_path) + "?Size=1.5%20gb&codec=INT8&")
    assert (tier.name, tier.capacity, tier.codec.name) == (f"file://{tmp_path}/my kv", 1_500_000_000, "int8")


@pytest.mark.parametrize(("text", "seconds"), [("500ms", 0.5), ("30", 30), ("1.5H", 5400), ("7d", 604800)])
def test_times_have_units(text, seconds):
    assert parse_url(f"{S3}&ttl={text}").seconds("ttl", 1) == seconds


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("", "a tier must be"),
        ("memory", "a tier must be"),
        ("localhost:6379", "a tier must be"),
        ("redis:/:hunter2@127.0.0.1:1", "a tier must be"),
        ("ftp://me:hunter2@127.0.0.1:1", "a tier must be"),
        ("kv\nfolder", "control characters"),
        ("file://kv", "three slashes"),
        ("memory://2GiB", "takes only options"),
        ("memory://?size=lots", "size must be a size"),
        ("memory://?size=0", "size must be above 0"),
        ("memory://?size=", "give size once"),
        ("kv?size=1G&size=2G", "give size once"),
        ("kv?codec=int5", "codec must be one of raw, int8, int4, sparse, svd"),
        ("kv?codec=int8&quality=5", "codec int8 has no quality; int4, sparse, svd do"),
        *((f"kv?codec=svd&quality={bad}", "a whole number from 1") for bad in ("0", "10", "0.5", "high")),
        ("kv?codec=int4&calibration=a", "only codec=svd takes a calibration"),
        ("kv?sise=1G", "unknown option 'sise'; it takes codec, quality, calibration, size"),
        ("redis://", "does not have the form"),
        ("redis://127.0.0.1:port", "does not have the form"),
        ("redis://me:hunter2", "does not have the form"),
        ("redis://me:1/hunter2@127.0.0.1:1", "percent-encode"),
        ("redis://hunter2:1?x@127.0.0.1:1", "percent-encode"),
        ("redis://hunter2:1#x@127.0.0.1:1", "percent-encode"),
        ("redis://:hunter2@127.0.0.1:1/cache", "database number"),
        ("redis://127.0.0.1:1?password=hunter2", "unknown option 'password'"),
        ("redis://127.0.0.1:1?timeout=0", "timeout must be a time"),
        ("rediss://127.0.0.1:1?ssl_ca_certs=absent.pem", "must name a file"),
        (f"{S3}&size=1G", "it takes codec, quality, calibration, ttl"),
        (f"{S3}&ttl=soon", "ttl must be a time"),
        (f"{S3}&region=us%20east", "region must be"),
        (S3.replace("http://", ""), "endpoint must be like"),
        (S3.replace(":1", ":99999"), "endpoint must be like"),
        (S3.replace("http://", "http://me:hunter2%40"), "endpoint must be like"),
        (S3.replace("key:", ""), "give both"),
        (S3.replace("bucket", "bucket:9000"), "goes in endpoint="),
        (S3.replace("prefix", "a//b"), "its prefix"),
    ],
)
def test_a_bad_url_is_one_line_without_its_secret_and_makes_nothing(tmp_path, url, reason):
    with pytest.raises(KvtideError, match=reason) as caught:
        open_tier(url)
    assert "\n" not in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("url", "package", "extra"), [("redis://127.0.0.1:1", "redis", "redis"), (S3, "obstore", "s3")]
)
def test_a_missing_extra_is_named(monkeypatch, url, package, extra):
    for name in list(sys.modules):
        if name.startswith((f"{package}.", f"kvtide.kv.tiers.{extra}")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(KvtideError, match=rf"needs the package {package}; run: pip install 'kvtide\[{extra}\]'"):
        open_tier(url)


@pytest.mark.parametrize(
    ("name", "value"),
    [("AWS_SESSION_TOKEN", "hunter2\r"), ("AWS_ENDPOINT_URL", "127.0.0.1:1"), ("AWS_REGION", "localhost/")],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(KvtideError, match=name):
        open_tier(S3)
