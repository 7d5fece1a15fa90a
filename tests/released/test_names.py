"""The Python names in the docs of release 0.1.0."""

from importlib.util import find_spec
from pkgutil import resolve_name

import pytest

from kvtide import LLM, KvtideError, SamplingParams, StructuredOutputsParams
from tests.released.cases import make_model

MESSAGES = [{"role": "user", "content": "When is high tide in Cork?"}]
TOOLS = [{"type": "function", "function": {"name": "high_tide", "parameters": {"properties": {}}}}]
EVERY_FIELD = SamplingParams(
    max_tokens=3,
    min_tokens=3,
    n=2,
    temperature=0.5,
    top_k=5,
    top_p=0.9,
    min_p=0.01,
    seed=1,
    presence_penalty=0.1,
    frequency_penalty=0.1,
    repetition_penalty=1.1,
    logit_bias={5: 1},
    stop=["never"],
    stop_token_ids=[1],
    ignore_eos=True,
    logprobs=1,
    prompt_logprobs=1,
)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("released"), "llama")
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    with LLM(model, kv_cache_memory_bytes="1MiB", chat_template=template, threads=1) as llm:
        yield llm


def test_a_result_has_its_fields(llm):
    (result,) = llm.generate("Tide", EVERY_FIELD, priority=1, cache_salt="a", kv_cache={"exact": True, "store": False})
    assert (result.index, result.prompt, len(result.prompt_token_ids), result.num_cached_tokens) == (0, "Tide", 4, 0)
    assert [entry is None for entry in result.prompt_logprobs] == [True, False, False, False]
    sample = result.outputs[1]
    assert (sample.index, len(sample.token_ids), sample.finish_reason, type(sample.text)) == (1, 3, "length", str)
    likeliest = min(sample.logprobs[0].values(), key=lambda entry: entry.rank or 2)
    assert likeliest.rank == 1 and likeliest.logprob < 0


def test_a_chat_takes_its_keywords_and_streams(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["noon"]))
    keywords = {"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False, "chat_template_kwargs": {"a": 1}}
    (result,) = llm.chat(MESSAGES, params, add_generation_prompt=True, continue_final_message=False, **keywords)
    reply = result.outputs[0]
    assert reply.message == {"role": "assistant", "content": "noon"} and not reply.reasoning and not reply.tool_calls
    for stream in (llm.chat_stream(MESSAGES, params), llm.generate_stream([5, 6], params)):
        assert "".join(update.outputs[0].text for update in stream) == "noon"


@pytest.mark.parametrize(
    ("field", "value", "text"),
    [
        ("json", {"const": 7}, "7"),
        ("json_object", True, "{"),
        ("regex", "tide", "tide"),
        ("grammar", 'root ::= "ebb"', "ebb"),
    ],
)
def test_structured_outputs_take_their_fields(llm, field, value, text):
    params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(**{field: value}))
    assert llm.generate("Say", params)[0].outputs[0].text.startswith(text)


def test_an_impossible_call_raises_an_error_of_both_kinds(llm):
    with pytest.raises(KvtideError) as caught:
        llm.generate([5] * 2000)
    assert isinstance(caught.value, ValueError)


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_ray_serve_finds_the_application():
    assert callable(resolve_name("kvtide.cluster.app:build"))
