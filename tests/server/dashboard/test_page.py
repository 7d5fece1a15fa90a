"""The page as a whole: its files, its looks, its keys and its server's absence."""

import re
import socket
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from kvtide.server.run import bind
from tests.server import harness
from tests.server.dashboard.browser import say, sign_in
from tests.server.harness import COMPLETIONS, HELLO, serving
from tests.tiny import EOS_TOKEN_ID

MARKUP = '<img src=x onerror="alert(1)">\n<b>bold</b> &amp; </p><script>alert(2)</script>'


@pytest.fixture
def port_that_stays(monkeypatch):
    with socket.socket() as holder:  # it keeps the port from others, and refuses connections between the two servers
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        monkeypatch.setattr(harness, "bind", lambda *_: bind(*holder.getsockname()))
        yield


def test_the_second_turn_of_a_chat_hits_and_all_that_users_wrote_stays_text(page, tiny_model):
    settings = {"served_model_name": [MARKUP], "kv_tier": ["memory://?size=1MiB"]}
    with serving(tiny_model, **settings) as server:
        server.fetch(COMPLETIONS, {"prompt": "a", "max_tokens": 1}, {"X-Request-Id": "<b>mine</b>"})
        server.backend.say([*server.tokenizer.encode(MARKUP), EOS_TOKEN_ID] * 2)
        page.goto(server.url)
        counts = []
        for turn in range(2):
            say(page, MARKUP)
            receipt = page.locator(".receipt").nth(turn)
            expect(receipt).to_contain_text("prompt tokens cached")
            counts.append([int(number) for number in re.match(r"(\d+) of (\d+)", receipt.text_content()).groups()])
        (first_cached, first_length), (cached, length) = counts
        assert first_cached == 0
        assert cached > first_length > 32
        expect(page.locator("#rows tr").first).to_contain_text(f"{cached} / {length}")
        expect(page.locator("#hit-rate .headline")).to_contain_text(re.compile(r"^\d\d%"))
        expect(page.locator("#flow")).to_contain_text("memory://")
        expect(page.locator("#verdict")).to_contain_text("3 requests")

        assert page.locator(".turn > p").all_text_contents() == [MARKUP] * 4
        assert page.locator("#model").text_content() == MARKUP
        expect(page.locator("#rows .name").last).to_have_text("<b>mine</b>")
        assert page.locator("main img, main script, .turn > p *, #model *, .name *").count() == 0
        assert page.complaints == []
        assert all(url.startswith(f"{server.url}/") for url in page.fetched)
        for absent in (page.get_by_label("Replica"), page.locator("#snapshots"), page.get_by_text("no snapshot")):
            expect(absent).to_be_hidden()


def test_a_hybrids_page_shows_each_kind_and_a_miss_for_want_of_a_snapshot(page, hybrid_models):
    with serving(hybrid_models["delta_net"]) as server:
        for question in (7, 8, 9):
            server.complete([5] * 170 + [question] * 70)
        page.goto(server.url)
        expect(page.locator("#kinds > span")).to_have_text(["Full rows", "State", "State snapshots"])
        expect(page.locator("#kinds > small").last).to_have_text(re.compile(r"0 B live · [\d.]+ KiB cached"))
        expect(page.locator("#snapshots")).to_contain_text("1 resumed from")
        expect(page.locator("#pool-size")).not_to_contain_text("tokens")
        expect(page.locator("#rows .tag")).to_have_text(["hit", "no snapshot", "new text"])
        page.get_by_role("radio", name="no snapshot").check()
        expect(page.locator("#rows tr")).to_have_count(1)
        assert page.complaints == []


def test_it_fits_a_phone_and_follows_the_theme_by_keyboard(page, server):
    server.complete()
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.url)
    expect(page.locator("#rows .name").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    assert page.complaints == []


def test_it_asks_for_a_key_and_shows_that_keys_requests_alone(page, tiny_model):
    with serving(tiny_model, api_key=["first", "second"]) as server:
        for key in ("first", "second"):
            server.fetch(COMPLETIONS, {"prompt": "a", "max_tokens": 1}, {"x-api-key": key, "X-Request-Id": f"by-{key}"})
        page.goto(server.url)
        expect(page.locator("#key")).to_be_focused()
        assert page.complaints == []
        sign_in(page, "wr\u014dng")
        expect(page.locator("#key-error")).to_contain_text("does not accept")
        sign_in(page, "second")
        expect(page.locator("#rows .name")).to_have_text(["by-second"])


@pytest.mark.parametrize("how", ["signing out", "revoking the key"])
def test_nothing_of_a_key_remains_after(how, page, tiny_model, port_that_stays):
    with ExitStack() as stack:
        server = stack.enter_context(serving(tiny_model, api_key=["first-key", "second-key"]))
        server.backend.say([*server.tokenizer.encode("A private reply"), EOS_TOKEN_ID])
        page.goto(server.url)
        sign_in(page, "first-key")
        say(page, "A private question")
        expect(page.locator(".receipt")).to_be_visible()
        page.get_by_label("Message").fill("A private draft")
        page.locator("#rows .name").click()
        if how == "signing out":
            page.get_by_role("button", name="Sign out").click()
        else:
            stack.close()
            stack.enter_context(serving(tiny_model, api_key=["second-key"]))
        expect(page.locator("#key")).to_be_visible()
        assert not re.search("private|chatcmpl|prompt tokens in", page.content())
        expect(page.get_by_label("Message")).to_have_value("")
        if how == "signing out":
            assert "first-key" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
        sign_in(page, "second-key")
        expect(page.locator("#requests")).to_contain_text("No requests yet")
        assert say(page, "Hello")["messages"] == HELLO


def test_it_says_that_the_server_is_gone_and_recovers_when_it_returns(page, tiny_model, port_that_stays):
    with serving(tiny_model) as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("tiny")
    expect(page.locator("#notices")).to_contain_text("The server is not answering")
    say(page, "Anyone there?")
    expect(page.locator("#turns .bad")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("Anyone there?")
    with serving(tiny_model, served_model_name=["back"]):
        expect(page.locator("#model")).to_have_text("back")
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator("#notices")).to_be_empty()


@pytest.mark.parametrize("path", ["/dashboard/absent.js", "/dashboard/..%2F__init__.py", "/dashboard/../v1/cache"])
def test_only_the_pages_own_files_are_served(path, server):
    server.refusal(path, None, 404)
