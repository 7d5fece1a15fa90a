import pytest
from playwright.sync_api import expect

from tests.server.dashboard.browser import say
from tests.server.harness import wait_until
from tests.tiny import EOS_TOKEN_ID

TO_THE_END = "(turns) => turns.scrollHeight - turns.clientHeight - turns.scrollTop"


def test_the_model_gets_a_stopped_turn_as_the_page_shows_it(page, server):
    server.backend.say(server.tokenizer.encode("The tide comes in and goes out. " * 10))
    server.backend.allow(6)
    page.goto(server.url)
    say(page, "Tell me")
    expect(page.locator(".assistant")).to_contain_text("The tide")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant")).to_contain_text("Stopped")
    shown = page.locator(".turn > p").all_text_contents()
    turns = [(message["role"], message["content"]) for message in say(page, "Go on")["messages"]]
    assert turns == [("user", "Tell me"), ("assistant", shown[1]), ("user", "Go on")]


@pytest.mark.parametrize("fate", ["refused", "stopped"])
def test_a_message_that_gets_no_reply_leaves_the_chat_and_returns_to_the_box(fate, page, server):
    text = "tide " * 3000 if fate == "refused" else "Never mind "
    server.backend.allow(0)
    page.goto(server.url)
    say(page, text)
    if fate == "stopped":
        page.get_by_role("button", name="Stop").click()
    expect(page.locator("#turns")).to_contain_text("maximum context length is 2048" if fate == "refused" else "Stopped")
    expect(page.get_by_label("Message")).to_have_value(text.strip())
    assert page.locator(".turn").count() == 0
    assert len(say(page, "Hello")["messages"]) == 1
    expect(page.locator("#turns")).to_have_text("Hello")


def test_a_reply_says_that_it_was_cut_off_only_if_it_was(page, server):
    word = server.tokenizer.encode(" the")
    server.backend.say([*word, EOS_TOKEN_ID, *word * 256])
    page.goto(server.url)
    for turn in range(2):
        say(page, "Talk")
        expect(page.locator(".receipt").nth(turn)).to_be_visible()
    whole, cut = page.locator(".assistant").all_text_contents()
    assert "Cut off" not in whole
    assert "Cut off after 256 tokens" in cut


def test_the_chat_follows_a_reply_only_while_the_reader_is_at_its_end(page, server):
    server.backend.say([*server.tokenizer.encode("a\n" * 40 + "b\n" * 10 + "c\n" * 10), EOS_TOKEN_ID])
    server.backend.allow(80)
    page.goto(server.url)
    say(page, "Count")
    turns, reply = page.locator("#turns"), page.locator(".assistant > p")
    expect(reply).to_contain_text("a\n" * 39)
    assert turns.evaluate("(turns) => turns.scrollTop") > 0
    assert turns.evaluate(TO_THE_END) < 2

    turns.evaluate("(turns) => turns.scrollTop = 0")
    server.backend.allow(20)
    expect(reply).to_contain_text("b\n" * 9)
    assert turns.evaluate("(turns) => turns.scrollTop") == 0

    turns.evaluate("(turns) => turns.scrollTop = turns.scrollHeight")
    server.backend.allow()
    expect(page.locator(".receipt")).to_be_visible()
    assert turns.evaluate(TO_THE_END) < 2


def test_a_double_click_on_send_sends_one_message_and_stops_nothing(page, server):
    server.backend.say([*server.tokenizer.encode("Yes"), EOS_TOKEN_ID])
    server.backend.allow(0)
    page.goto(server.url)
    page.get_by_label("Message").fill("Once")
    page.get_by_role("button", name="Send").dblclick()
    wait_until(server.backend.is_holding)
    server.backend.allow()
    expect(page.locator(".receipt")).to_be_visible()
    assert page.locator(".turn > p").all_text_contents() == ["Once", "Yes"]
    expect(page.get_by_label("Message")).to_have_value("")
    assert sum("chat/completions" in url for url in page.fetched) == 1


def test_a_new_chat_drops_the_reply_that_is_being_written(page, server):
    server.backend.allow(0)
    page.goto(server.url)
    say(page, "The old one")
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_label("Message")).to_have_value("")
    assert len(say(page, "The new one")["messages"]) == 1
    expect(page.locator("#turns")).to_have_text("The new one")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
