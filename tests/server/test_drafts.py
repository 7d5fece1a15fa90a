"""A step may bring several tokens of a reply."""

from tests.engine.fake import fix_costs
from tests.server.harness import serving


def test_a_reply_that_is_drafted_from_an_earlier_one_reads_the_same_and_ends_at_its_stop_string(tiny_model):
    fields = {"max_tokens": 60, "temperature": 1, "seed": 3, "logprobs": True, "top_logprobs": 2, "cache_salt": "s"}

    def streamed(**further):
        choices = [chunk.choices[0] for chunk in server.chat(stream=True, **fields, **further)]
        logprobs = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
        return "".join(choice.delta.content or "" for choice in choices), logprobs

    with serving(tiny_model, speculate=32) as server:
        fix_costs(server.runtime.engine)
        whole = server.chat(**fields).choices[0]
        text, accepted = whole.message.content, server.stats.accepted_tokens
        assert streamed() == (text, whole.logprobs.content)
        assert server.stats.accepted_tokens > accepted + 45
        stop = text[len(text) // 2 :][:6]
        assert streamed(stop=stop)[0] == text[: text.index(stop)]
