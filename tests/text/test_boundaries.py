from itertools import takewhile
from operator import eq

import pytest

from kvtide.text.chat.boundaries import BoundaryFinder
from kvtide.text.chat.conversation import Call, Chat, Tool, assistant_message, tool_message
from kvtide.text.chat.dialect import Dialect
from kvtide.text.tokenizer import Tokenizer
from tests import dialects

SYSTEM = {"role": "system", "content": "You pilot boats through the narrows."}
TOOLS = [Tool("depth", "Of the sea")]
TEMPLATES = {
    "plain": None,
    "hermes": dialects.HERMES,
    "llama3": dialects.LLAMA3,
    "thinking": dialects.THINKING,
    "folded": dialects.FOLDED,
    "channels": dialects.CHANNELS,
    "harmony": dialects.HARMONY,
}


def user(text):
    return {"role": "user", "content": text}


def round_of(name):
    return [assistant_message("", "Let me look", [Call(name, "depth", {})]), tool_message(name, "Seven metres, mud")]


CHATTING = [SYSTEM, user("How is the sea?"), assistant_message("Calm", "Hm"), user("And tomorrow, or the day after?")]
WORKING = [*CHATTING, *round_of("1"), *round_of("2")]
NEW_QUESTION = [assistant_message("Well", "Hm"), user("Why?")]


@pytest.fixture(scope="module")
def marked(tiny_model, tmp_path_factory):
    return dialects.with_markers(tiny_model, tmp_path_factory.mktemp("marked"), dialects.CHANNEL_TOKENS)


class Model:
    def __init__(self, folder, template):
        self.tokenizer = Tokenizer(folder, template)
        self.dialect = Dialect(self.tokenizer)
        self.find = BoundaryFinder(self.tokenizer, self.dialect).find

    def encode(self, messages, tools=(), **fields):
        return self.tokenizer.encode_rendered(self.dialect.render(Chat(messages, tools, **fields)))

    def shared(self, messages, other, tools=()):
        return sum(takewhile(bool, map(eq, self.encode(messages, tools), self.encode(other, tools))))


@pytest.fixture(scope="module", params=TEMPLATES)
def model(marked, request):
    return Model(marked, TEMPLATES[request.param])


def assert_just_before(found, shared):
    assert shared - 2 <= found <= shared


@pytest.mark.parametrize(
    ("messages", "tools", "sequel"), [(CHATTING, (), NEW_QUESTION), (WORKING, TOOLS, round_of("3"))]
)
def test_each_boundary_is_just_before_the_token_at_which_such_a_prompt_departs(model, messages, tools, sequel):
    prompt = model.encode(messages, tools)
    found = model.find(prompt, Chat(messages, tools))
    assert_just_before(found.system, model.shared(messages, [SYSTEM, user("Zebras?")], tools))
    assert_just_before(found.message, model.shared(messages, [*messages[:-1], messages[-1] | {"content": "Z"}], tools))
    assert_just_before(found.question or found.turn, model.shared(messages, [*messages, *NEW_QUESTION], tools))
    assert found.message < found.turn <= model.shared(messages, [*messages, *sequel], tools)
    from_tokens = model.find(prompt)
    assert from_tokens[1:] == found[1:]
    assert 0 < from_tokens.system <= found.system + 1


def test_a_system_prompt_alone_renders_and_ends_where_its_conversations_part(model):
    prompt = model.encode([SYSTEM])
    assert SYSTEM["content"] in model.tokenizer.decode(prompt)
    assert_just_before(model.find(prompt, Chat([SYSTEM])).system, model.shared([SYSTEM], CHATTING))


def test_a_message_that_quotes_the_template_moves_no_boundary(model):
    quoting = [*CHATTING[:-1], user(model.dialect.render(Chat(CHATTING)))]
    assert model.find(model.encode(quoting)).message == model.find(model.encode(CHATTING)).message


def test_no_turn_is_named_before_its_reply_is_opened(model):
    assert model.find(model.encode(CHATTING, add_generation_prompt=False)).turn == 0


@pytest.mark.parametrize("prompt", [[], [5, 6, 7], [1], [-1, 2**70, 1.5]])
def test_tokens_that_are_no_chat_have_none(model, prompt):
    assert not any(model.find(prompt))


def test_a_template_without_control_tokens_has_boundaries_too(marked):
    model = Model(marked, dialects.MISTRAL)
    found = model.find(model.encode(CHATTING))
    assert_just_before(found.message, model.shared(CHATTING, [*CHATTING[:-1], user("Z")]))
    assert_just_before(found.turn, model.shared(CHATTING, [*CHATTING, *NEW_QUESTION]))


def test_no_turn_is_named_if_the_template_moves_the_system_prompt_to_each_new_question(marked):
    moving = dialects.FOLDED.replace("lead * loop.first", "lead * loop.last")
    model = Model(marked, moving)
    assert model.find(model.encode(CHATTING), Chat(CHATTING)).turn == 0


def test_a_template_that_refuses_all_other_conversations_gives_none_and_no_error(marked):
    model = Model(marked, "{{ messages[3].content if 'tomorrow' in messages[3].content else raise_exception('no') }}")
    assert not any(model.find(model.encode(CHATTING), Chat(CHATTING)))
