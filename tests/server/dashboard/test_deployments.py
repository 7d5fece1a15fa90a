"""The page with what a real deployment adds: remote and lossy tiers, and a reverse proxy."""

import re

import pytest
from playwright.sync_api import expect

from testkit.servers import S3Server
from tests.server.dashboard.browser import reverse_proxy, say, sign_in
from tests.server.harness import serving, wait_until
from tests.tiny import PROSE

DOCUMENT = list(range(10, 10 + 4 * 32 + 5))


def await_writes(server):
    server.wait_until_idle()
    wait_until(lambda: not any(writer.num_queued for writer in server.runtime.engine.cache.blocks.tiers.writers))


@pytest.mark.parametrize(
    ("kind", "codec", "label"), [("redis", "raw", "raw"), ("s3", "raw", "raw"), ("redis", "int4", "int4 (lossy)")]
)
def test_a_tier_shows_its_codec_and_hits_and_no_credentials(kind, codec, label, page, tiny_model, request, patient):
    url = request.getfixturevalue(f"{kind}_server").url(codec=codec)
    with serving(tiny_model, kv_tier=[url], kv_warming=False) as server:
        server.complete(DOCUMENT)
        await_writes(server)
        server.fetch("/reset_prefix_cache", {})
        server.complete(DOCUMENT)
        page.goto(server.url)
        tier = page.locator("#flow .node", has_text=f"{kind}://")
        expect(tier).to_contain_text("4 hits")
        expect(tier).to_contain_text(re.compile(r"\d KiB"))
        facts = " ".join(tier.text_content().split())
        ratio = float(re.search(rf"{re.escape(label)}, ([\d.]+)×", facts)[1])  # noqa: RUF001
        assert ratio > 2 if codec == "int4" else ratio == pytest.approx(1, abs=0.05)
        expect(page.locator(".lane.in")).to_contain_text(re.compile(r"loaded .*\d KiB"))
        expect(page.locator("#sources")).to_contain_text("from tiers 48%")
        expect(page.locator("#rows tr").first).to_contain_text("128 / 133hit")
        expect(page.locator("#notices")).to_be_empty()
        assert S3Server.secret not in page.content()
        assert page.complaints == []


def test_the_banner_of_a_failed_tier_clears_when_it_is_back_without_any_request(
    page, tiny_model, redis_server, patient
):
    with serving(tiny_model, kv_tier=[redis_server.url()]) as server:
        redis_server.stop()
        server.complete(DOCUMENT)
        await_writes(server)
        page.goto(server.url)
        expect(page.locator("#notices")).to_contain_text(re.compile("The tier redis://.* is failing"))
        redis_server.start()
        expect(page.locator("#notices")).to_be_empty()
        expect(page.locator("#flow .node", has_text="redis://").locator("small").first).to_have_text(re.compile("^0 B"))


@pytest.mark.parametrize("key", [None, "secret"])
def test_it_works_under_a_proxys_prefix_and_lists_requests_there_only_with_a_key(key, page, tiny_model):
    with serving(tiny_model, api_key=[key] if key else []) as server, reverse_proxy(server.address, "/llm/a") as url:
        page.goto(url)
        if key:
            sign_in(page, key)
        say(page, PROSE[:200])
        expect(page.locator(".receipt")).to_contain_text("prompt tokens cached")
        expect(page.locator("#status")).to_have_text("Live")
        if key:
            expect(page.locator("#rows .tag")).to_have_text(["new or changed text"])
            page.get_by_role("button", name="Sign out").click()
            expect(page.locator("#key")).to_be_visible()
        else:
            expect(page.locator("#requests")).to_contain_text(re.compile("Requests are hidden.*--api-key"))
            assert page.locator("#rows tr").count() == page.get_by_role("radio").count() == 0
        assert page.complaints == []
        assert all(fetched.startswith(url) for fetched in page.fetched)
