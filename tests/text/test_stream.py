from hypothesis import given, settings
from hypothesis import strategies as st

from kvtide.text.tokenizer import Tokenizer

LETTERS = "ab é潮🌊\n"
texts = st.text(LETTERS, max_size=16)
quick = settings(deadline=None, max_examples=60)


def pieces(tokenizer, ids, stop=(), prompt=(), *, min_tokens=0, **options):
    """What a stream gives for each token, as the engine drives it, and whether it stopped."""
    stream = tokenizer.stream_factory(prompt, stop, **{"continues_prompt": bool(prompt)} | options)()
    found = []
    for count, token in enumerate(ids, 1):
        found.append(stream.push(token, count > min_tokens))
        if stream.stopped:
            return found, True
    return [*found, stream.flush()], False


def joined(*args, **options):
    found, stopped = pieces(*args, **options)
    return "".join(found), stopped


@quick
@given(text=texts, data=st.data())
def test_prompt_and_stream_join_up_wherever_the_prompt_ends(tokenizer, text, data):
    ids = tokenizer.encode(text)
    cut = data.draw(st.integers(0, len(ids)))
    assert tokenizer.decode(ids[:cut]) + joined(tokenizer, ids[cut:], prompt=ids[:cut])[0] == text


@quick
@given(ids=st.lists(st.integers(0, 600), max_size=12), skip=st.booleans())
def test_any_tokens_stream_as_they_decode(tokenizer, ids, skip):
    assert joined(tokenizer, ids, skip_special_tokens=skip) == (tokenizer.decode(ids, skip), False)


@quick
@given(text=texts, stop=st.lists(st.text(LETTERS, min_size=1, max_size=3), min_size=1, max_size=5))
def test_text_ends_before_the_first_stop_string_to_be_complete(tokenizer, text, stop):
    expected = (text, False)
    for end in range(len(text), 0, -1):
        if lengths := [len(string) for string in stop if text[:end].endswith(string)]:
            expected = (text[: end - max(lengths)], True)
    assert joined(tokenizer, tokenizer.encode(text), stop) == expected


def test_text_is_held_only_while_it_may_become_a_stop_string(tokenizer, oracle):
    ids = oracle.convert_tokens_to_ids(list("aabx"))
    assert pieces(tokenizer, ids, ["abc"]) == (["", "a", "", "abx", ""], False)


def test_a_stop_string_within_min_tokens_does_not_count(tokenizer, oracle):
    ids = oracle.convert_tokens_to_ids(list("abxaby"))
    assert joined(tokenizer, ids, ["ab"], min_tokens=2) == ("abx", True)


def test_a_character_that_the_last_token_leaves_unfinished_is_left_out(tokenizer):
    assert joined(tokenizer, tokenizer.encode("a𓀀")[:-1]) == ("a", False)


def test_a_special_token_works_as_a_stop_string(tokenizer, oracle):
    ids = [*tokenizer.encode("a"), oracle.eos_token_id, *tokenizer.encode("b", False)]
    for skip in (True, False):
        assert joined(tokenizer, ids, [oracle.eos_token], ids[:1], skip_special_tokens=skip)[1]
    assert joined(tokenizer, ids, [oracle.eos_token]) == ("a", True)


def test_only_a_continuation_keeps_sentencepieces_first_space(sentencepiece):
    tokenizer = Tokenizer(sentencepiece)
    prompt, ids = tokenizer.encode("the"), tokenizer.encode("tide", False)
    assert joined(tokenizer, ids, prompt=prompt)[0] == " tide"
    assert joined(tokenizer, ids, prompt=prompt, continues_prompt=False)[0] == "tide"
