import pytest

from kvtide.kv.blocks import BlockManager
from kvtide.telemetry import prompt_history
from kvtide.telemetry.prompt_history import PromptHistory
from tests.engine.fake import text

SYSTEM = text(100)


class Memory:
    def __init__(self, *prompts):
        self._cache = BlockManager(1)
        self.prompt_history = PromptHistory(self._cache.policy.history)
        for prompt in prompts:
            self.add(prompt)

    def add(self, prompt, tenant=""):
        self.prompt_history.remember(self._cache.open(prompt, tenant, ""), len(prompt))

    def compare(self, prompt, tenant=""):
        return self.prompt_history.compare(self._cache.open(prompt, tenant, ""), len(prompt))


def test_a_further_turn_is_new_text_and_a_rewritten_one_is_a_change():
    chat = [*SYSTEM, 30, *text(120, 1)]
    memory = Memory(SYSTEM, chat, text(200, 2))
    assert memory.compare(chat + text(50, 3)) == (221, False, True)
    assert memory.compare([*SYSTEM, 31, 32, *text(120, 1)]) == (100, True, False)
    assert memory.compare(text(200, 5)).is_changed is False


@pytest.mark.parametrize("seeds", [[1], [1, 2]])
def test_another_question_after_a_common_prefix_is_no_change(seeds):
    memory = Memory(*([*SYSTEM, 30 + seed, *text(80, seed)] for seed in seeds))
    assert memory.compare([*SYSTEM, 40, *text(80, 3)]) == (100, False, False)


def test_questions_that_end_in_one_instruction_are_no_change_and_a_short_prompts_time_stamp_is():
    memory = Memory([*SYSTEM, 30, *text(70, 1)], [1, 2, 30, *text(50, 2)])
    assert not memory.compare([*SYSTEM, 31, 32, *text(70, 1)]).is_changed
    assert memory.compare([1, 2, 31, 32, *text(50, 2)]) == (2, True, False)


def test_a_varying_head_is_a_change_however_often_it_has_varied():
    memory = Memory(*([1, 2, 3, 30 + hour, *SYSTEM, *text(20, hour)] for hour in range(1, 9)))
    for seed in range(100, 200):  # and however much else has come since
        memory.add(text(300, seed))
    assert memory.compare([1, 2, 3, 50, 51, *SYSTEM, *text(20, 9)]) == (3, True, False)


def test_each_tenant_keeps_its_latest_tokens(monkeypatch):
    monkeypatch.setattr(prompt_history, "MAX_TOKENS", 250)
    first, second, third = ([30 + seed, *text(99, seed)] for seed in range(3))
    memory = Memory(first, second, first[:50], third)
    for seed in range(5):
        memory.add(text(100, seed), "other")
    assert [memory.compare(prompt).num_seen for prompt in (first, second, third)] == [100, 0, 100]
