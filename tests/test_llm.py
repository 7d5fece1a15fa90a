import gc
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvtide.llm
from kvtide import LLM, KvtideError, SamplingParams
from kvtide.runtime import load
from kvtide.support.errors import EngineDeadError, InvalidRequestError
from tests.tiny import PROSE

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
PROMPTS = ["The harbour at", "Edith knew none of this at first, but", "A"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When is high tide?"}]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, max_num_seqs=8) as llm:
        yield llm


@pytest.fixture
def engines(monkeypatch):
    """The engine of each LLM that the test makes."""
    engines = []

    def load_and_note(settings):
        runtime = load(settings)
        engines.append(runtime.engine)
        return runtime

    monkeypatch.setattr(kvtide.llm, "load", load_and_note)
    return engines


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def test_a_program_for_vllm_runs(llm, tiny_model, capsys):
    keywords = {"tensor_parallel_size": 1, "trust_remote_code": True, "dtype": torch.bfloat16, "swap_space": 4}
    keywords |= {"hf_token": True, "served_model_name": "tiny"}
    with LLM(model=tiny_model, override_generation_config={"top_k": 1}, **keywords) as other:
        assert other.get_default_sampling_params() == SamplingParams(top_k=1)
        results = other.generate([{"prompt": PROMPTS[0]}, {"prompt_token_ids": [5, 6]}], use_tqdm=True)
    assert "2/2" in capsys.readouterr().err
    scored = llm.generate([PROMPTS[0], [5, 6]], SamplingParams(temperature=0, logprobs=2))
    assert tokens_of(results) == tokens_of(scored)
    [sample] = scored[0].outputs
    each = [entry[token].logprob for token, entry in zip(sample.token_ids, sample.logprobs, strict=True)]
    assert (sample.cumulative_logprob, results[0].outputs[0].cumulative_logprob) == (sum(each), None)


@pytest.mark.parametrize(
    ("call", "name", "neutral", "other"),
    [
        ("params", "include_stop_str_in_output", False, True),
        ("params", "best_of", 1, 2),
        ("params", "bad_words", [], ["a"]),
        ("params", "allowed_token_ids", None, np.arange(2)),
        ("generate", "lora_request", None, object()),
        ("generate", "priority", [1], [1, 2]),
        ("chat", "chat_template", None, "{{ messages }}"),
    ],
)
def test_a_keyword_of_vllms_is_harmless_or_refused_by_name(llm, call, name, neutral, other):
    def run(**keywords):
        if call == "params":
            return SamplingParams(detokenize=True, stop=None, logit_bias=None, **keywords)
        return getattr(llm, call)(CHAT if call == "chat" else "A", GREEDY, **keywords)[0].outputs

    assert run(**{name: neutral}) == run()
    with pytest.raises(InvalidRequestError, match=name):
        run(**{name: other})


@pytest.mark.parametrize(("method", "prompt"), [("generate", "A"), ("chat", CHAT)])
def test_results_say_what_vllms_do(llm, method, prompt):
    def run(token, **more):
        params = SamplingParams(max_tokens=2, n=2, logprobs=0, logit_bias={token: 100}, **more)
        return getattr(llm, method)(prompt, params)[0]

    tokenizer = llm.get_tokenizer()
    letter, end = tokenizer.decode([70]), tokenizer.eos_token_id
    results = [run(70), run(end), run(70, stop=letter), run(70, stop_token_ids=[70])]
    assert [result.outputs[1].stop_reason for result in results] == [None, None, letter, 70]
    assert [int(result.request_id) - int(results[0].request_id) for result in results] == [0, 1, 2, 3]
    assert all(result.finished for result in results)
    assert results[0].outputs[0].logprobs[0][70].decoded_token == letter
    texts = [run(end, ignore_eos=True, skip_special_tokens=skip).outputs[0].text for skip in (True, False)]
    assert texts == ["", tokenizer.eos_token * 2]


def test_the_tokenizer_answers_as_that_of_transformers(llm, tiny_model):
    def use(tokenizer):
        ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
        texts = tokenizer.apply_chat_template([CHAT, CHAT[1:]], tokenize=False)
        decoded = tokenizer.decode(ids), tokenizer.batch_decode([ids], skip_special_tokens=True)
        ends = tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids([tokenizer.eos_token])
        pieces = len(tokenizer), tokenizer.tokenize(PROMPTS[0]), tokenizer.convert_ids_to_tokens(ids)
        return ids, texts, decoded, ends, pieces, tokenizer.encode(PROMPTS[0]), tokenizer(PROMPTS).input_ids

    assert use(llm.get_tokenizer()) == use(AutoTokenizer.from_pretrained(tiny_model))


def test_an_engines_seed_repeats_a_run_whose_samples_still_differ(tiny_model):
    def run(seed):
        with LLM(tiny_model, seed=seed) as llm:
            return tokens_of(llm.generate(["A", "A"], SamplingParams(temperature=2, ignore_eos=True)))

    first = run(0)
    assert first == run(0) != run(1)
    assert first[0] != first[1]


def test_a_demanded_call_is_parsed_and_its_message_goes_back_into_the_conversation(llm):
    schema = {"properties": {"port": {"enum": ["Cork"]}}, "required": ["port"]}
    tools = [{"type": "function", "function": {"name": "high_tide", "parameters": schema}}]
    params = SamplingParams(max_tokens=200, n=2)
    [result] = llm.chat(CHAT, params, tools=tools, tool_choice={"name": "high_tide"})
    for reply in result.outputs:
        [call] = reply.tool_calls
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        assert (call.name, call.arguments) == ("high_tide", {"port": "Cork"})
    assert call.id != result.outputs[0].tool_calls[0].id
    history = [*CHAT, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    assert llm.chat(history, GREEDY, tools=tools)[0].num_cached_tokens > len(result.prompt_token_ids)


def test_each_prompt_of_a_batch_has_its_own_structure(llm):
    words = ["ebb", "flood"]
    params = [SamplingParams(structured_outputs=kvtide.StructuredOutputsParams(choice=[word])) for word in words]
    assert [result.outputs[0].text for result in llm.generate(["a", "a"], params)] == words


def test_a_read_budget_changes_answers_only_once_the_context_passes_it(llm):
    def logprobs(**kv_cache):
        params = SamplingParams(temperature=0, max_tokens=8, logprobs=1, ignore_eos=True)
        return llm.generate([list(range(3, 303))], params, kv_cache=kv_cache)[0].outputs[0].logprobs

    budgeted, exact = logprobs(read_budget=128), logprobs()
    assert budgeted[0] == exact[0]
    assert budgeted[1] != exact[1]
    assert logprobs(read_budget=307) == logprobs(read_budget=10**30) == logprobs(read_budget=128, exact=True) == exact


def test_a_retention_policy_is_asked_for_by_keyword(llm):
    [result] = llm.generate(PROSE, GREEDY, kv_cache={"retention": "window", "budget": 64})
    assert len(result.prompt_token_ids) > 2048  # the context


@pytest.mark.parametrize("keywords", [{"tools": [len]}, {"tool_choice": "any"}, {"kv_cache": {"stored": False}}])
def test_a_wrong_keyword_of_a_chat_is_named(llm, keywords):
    with pytest.raises(InvalidRequestError, match=next(iter(keywords))):
        llm.chat(CHAT, **keywords)
    with pytest.raises(TypeError, match="'tool'"):
        llm.chat(CHAT, tool=[])


def test_greedy_generation_equals_transformers(llm, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    for index, (prompt, result) in enumerate(zip(PROMPTS, llm.generate(PROMPTS, GREEDY), strict=True)):
        ids = tokenizer.encode(prompt)
        expected = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, eos_token_id=None)
        assert (result.index, result.prompt, result.prompt_token_ids) == (index, prompt, ids)
        assert result.outputs[0].token_ids == expected[0, len(ids) :].tolist()
        assert result.outputs[0].finish_reason == "length"


def test_a_prompt_may_be_text_or_ids_alone_or_in_a_list(llm):
    [expected] = llm.generate(PROMPTS[0], GREEDY)
    ids = expected.prompt_token_ids
    for prompts in (ids, [ids], np.array(ids), np.array([ids]), iter(PROMPTS[:1])):
        assert [result.outputs for result in llm.generate(prompts, GREEDY)] == [expected.outputs]
    assert llm.generate([]) == []


def test_results_keep_the_order_of_their_prompts_and_each_has_its_own_params(llm):
    lengths = [9, 1, 5]
    results = llm.generate(PROMPTS, [SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths])
    assert [len(tokens) for tokens in tokens_of(results)] == lengths


def test_a_batch_may_be_longer_than_a_servers_queue(llm):
    assert len(llm.generate([[5]] * 1100, SamplingParams(max_tokens=0))) == 1100


def test_seeded_samples_differ_and_repeat(llm):
    params = SamplingParams(n=3, seed=7, max_tokens=6, ignore_eos=True)
    [result] = llm.generate("A", params)
    assert [(sample.index, sample.finish_reason) for sample in result.outputs] == [(at, "length") for at in range(3)]
    assert len({tuple(sample.token_ids) for sample in result.outputs}) == 3
    assert llm.generate("A", params)[0].outputs == result.outputs


def test_logprobs_of_generated_tokens_equal_their_scores_as_a_prompt(llm):
    [first] = llm.generate([5, 6], SamplingParams(max_tokens=4, logprobs=2, seed=0, ignore_eos=True))
    sample = first.outputs[0]
    [scored] = llm.generate([5, 6, *sample.token_ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert scored.prompt_logprobs[0] is None
    for token, drawn, score in zip(sample.token_ids, sample.logprobs, scored.prompt_logprobs[2:], strict=True):
        assert next(iter(drawn)) == token
        assert {entry.rank for entry in drawn.values()} - {None} == {1, 2}
        assert drawn[token].logprob == pytest.approx(score[token].logprob, abs=5e-3)


def test_asked_tokens_have_the_logprobs_that_they_have_among_the_likeliest(llm):
    likeliest = llm.generate("A", SamplingParams(temperature=0, max_tokens=1, logprobs=5))[0].outputs[0].logprobs[0]
    chosen, *_, fifth = likeliest
    asked = llm.generate("A", SamplingParams(temperature=0, max_tokens=1, logprob_token_ids=[fifth]))[0].outputs[0]
    assert [(token, entry.logprob) for token, entry in asked.logprobs[0].items()] == [
        (token, likeliest[token].logprob) for token in (chosen, fifth)
    ]


def test_a_budget_ends_the_reasoning_and_a_stop_string_only_the_answer(llm):
    letter, begun = llm.get_tokenizer().decode([70]), [*CHAT, {"role": "assistant", "content": "<think>"}]
    params = SamplingParams(temperature=0, max_tokens=30, logit_bias={70: 100}, thinking_token_budget=5, stop=letter)
    [output] = llm.chat(begun, params, continue_final_message=True)[0].outputs
    assert (output.reasoning, output.text, output.finish_reason) == (letter * 5, "", "stop")


def test_a_repeated_prompt_is_cached_within_its_salt(llm):
    prompt = list(range(100, 170))
    cached = [llm.generate(prompt, GREEDY, cache_salt=salt)[0].num_cached_tokens for salt in ("a", "a", "b")]
    assert (cached[0], cached[2]) == (0, 0)
    assert cached[1] >= 64
    assert llm.reset_prefix_cache()
    assert llm.generate(prompt, GREEDY, cache_salt="a")[0].num_cached_tokens == 0


def test_chat_renders_the_template_as_transformers_does(llm, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in (CHAT, CHAT[1:])]
    results = llm.chat([CHAT, CHAT[1:]], GREEDY)
    assert [result.prompt_token_ids for result in results] == ids
    assert tokens_of(results) == tokens_of(llm.generate(ids, GREEDY))
    assert llm.chat(CHAT, GREEDY)[0].outputs == results[0].outputs
    parts = [{"type": "text", "text": text} for text in "ab"]
    first, second = llm.chat([[{"role": "user", "content": content}] for content in (parts, "a\nb")], GREEDY)
    assert first.prompt_token_ids == second.prompt_token_ids


def test_a_template_file_from_windows_is_used_with_its_variables(tiny_model, tmp_path):
    (tmp_path / "chat.jinja").write_bytes("{{ greeting }}\r\n{{ messages[-1].content }}\r\n".encode("utf-8-sig"))
    with LLM(tiny_model, chat_template=tmp_path / "chat.jinja") as llm:
        [result] = llm.chat(CHAT, GREEDY, chat_template_kwargs={"greeting": "Hello"})
        assert result.prompt_token_ids == llm.generate("Hello\nWhen is high tide?")[0].prompt_token_ids


@pytest.mark.parametrize(("method", "inputs"), [("generate", PROMPTS), ("chat", [CHAT, CHAT[1:]])])
def test_the_pieces_of_a_stream_join_to_the_whole(llm, method, inputs):
    updates = list(getattr(llm, f"{method}_stream")(inputs, GREEDY))
    for result in getattr(llm, method)(inputs, GREEDY):
        pieces = [update.outputs[0] for update in updates if update.index == result.index]
        assert "".join(piece.text for piece in pieces) == result.outputs[0].text != ""
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        assert len(pieces) > 1
    assert [update.finished for update in updates] == [bool(update.outputs[0].finish_reason) for update in updates]


def test_threads_can_share_an_llm(llm):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0], PROMPTS * 4))
    assert tokens_of(results) == tokens_of(llm.generate(PROMPTS, GREEDY)) * 4


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("generate", [""], "the prompt is empty"),
        ("generate", [["fine", PROSE * 2]], "maximum context length is 2048 tokens"),
        ("generate", [[1, 515]], "token id 515"),
        ("generate", [[1.5]], "each prompt must be text or a list of token ids"),
        ("generate", [b"bytes"], "prompts must be a list, not bytes"),
        ("generate", [None], "prompts must be a list, not NoneType"),
        ("generate", ["A", {"temperature": 0}], "sampling_params must be a SamplingParams"),
        ("generate", [PROMPTS, [GREEDY]], "a list of 3"),
        ("chat", ["Hi"], "messages must be a list such as"),
        ("chat", [[{"content": "Hi"}]], "messages must be a list such as"),
        ("chat", [[CHAT[0], {"role": "user", "text": "Hi"}]], "messages[1] must have a string as its content"),
        ("chat", [[{"role": "user", "content": [{"type": "image_url"}]}]], "reads only text"),
    ],
)
def test_a_wrong_call_is_refused_at_once_and_the_next_one_works(llm, method, arguments, message):
    with pytest.raises(InvalidRequestError, match=re.escape(message)):
        getattr(llm, f"{method}_stream")(*arguments)
    assert len(llm.generate("A", GREEDY)[0].outputs[0].token_ids) == 12


@pytest.mark.parametrize("keyword", ["priority", "cache_salt"])
def test_a_wrong_keyword_does_not_reach_the_engine(llm, keyword):
    with pytest.raises(InvalidRequestError, match=keyword):
        llm.generate("A", **{keyword: 1.5})


def test_dropping_a_stream_aborts_it_and_frees_its_blocks(tiny_model, engines):
    with LLM(tiny_model) as llm:
        next(llm.generate_stream(PROMPTS, [GREEDY, ENDLESS, ENDLESS]))
        llm.generate("A", GREEDY)  # the aborts are ahead of it in the queue
        assert (engines[0].stats.running, engines[0].stats.held_blocks) == (0, 0)


def test_closing_fails_unfinished_and_later_calls(tiny_model):
    with LLM(tiny_model) as llm:
        stream = llm.generate_stream(PROMPTS * 20, ENDLESS)
        next(stream)
    llm.close()
    for call in (lambda: list(stream), lambda: llm.generate("A")):
        with pytest.raises(KvtideError, match="this LLM is closed"):
            call()


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_the_weights_and_the_thread_go_with_the_llm(tiny_model, engines, closed):
    threads = set(threading.enumerate())
    llm = LLM(tiny_model)
    llm.generate("A")
    backend = weakref.ref(engines.pop().backend)
    gc.disable()  # a process that loads one model after another cannot wait for a collection
    try:
        if closed:
            llm.close()
        else:
            del llm
        assert backend() is None
    finally:
        gc.enable()
    assert set(threading.enumerate()) <= threads


def test_a_failed_engine_raises_in_the_caller(tiny_model, engines, monkeypatch):
    with LLM(tiny_model) as llm:
        monkeypatch.setattr(engines[0], "step", lambda: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineDeadError, match="division by zero"):
                llm.generate("A")
