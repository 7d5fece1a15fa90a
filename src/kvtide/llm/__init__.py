"""The engine as a Python library. Calls and results have the shape of vLLM's."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count
from os import PathLike
from typing import Any, Self, Unpack

from kvtide.engine.request import Delta, Request
from kvtide.llm.inputs import (
    NEUTRAL,
    NEUTRAL_IN_A_CHAT,
    ChatKeywords,
    Keywords,
    as_batch,
    options_for,
    read_chat,
    read_prompts,
)
from kvtide.llm.progress import with_progress
from kvtide.llm.results import OutputWriter, RequestOutput, Stream, TurnReader, gather
from kvtide.llm.shared import CLOSED, SharedEngine
from kvtide.llm.tokenizer import LibraryTokenizer
from kvtide.runtime import load
from kvtide.runtime.hub_access import hub_access
from kvtide.runtime.intake import Turn, naming_prompt
from kvtide.runtime.loading import CHECKS
from kvtide.sampling_params import SamplingParams
from kvtide.settings import LibrarySettings, Settings
from kvtide.support.errors import EngineDeadError
from kvtide.support.keywords import check_keywords
from kvtide.text.grammar.source import Constraint

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model, which any number of threads may share. The keywords are the command line's flags, and vLLM's."""

    def __init__(self, model: str | PathLike[str] | Settings, **settings: object) -> None:
        if isinstance(model, Settings) and not settings:
            runtime = load(model)
        else:
            resolved = LibrarySettings.resolve({"model": model, **settings}, checks=CHECKS)
            with hub_access(resolved.download_dir, resolved.hf_token):
                runtime = load(resolved)
        engine = SharedEngine(runtime)
        self._sampling = runtime.sampling
        self._tokenizer = LibraryTokenizer(runtime.tokenizer, runtime.model_config.vocab_size)
        self._new_writer = partial(OutputWriter, ids=count(), tokenizer=runtime.tokenizer)
        self._engine: SharedEngine | None = engine
        self._close = weakref.finalize(self, engine.close)  # also when collected, and at exit

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, **keywords: Unpack[Keywords]
    ) -> list[RequestOutput]:
        """Continue one prompt or many, each text or token ids. Results come in the prompts' order."""
        return gather(self.generate_stream(prompts, sampling_params, **keywords))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **keywords: Unpack[ChatKeywords],
    ) -> list[RequestOutput]:
        """Answer one conversation or many, each a list of messages with a role and content."""
        return gather(self.chat_stream(messages, sampling_params, **keywords))

    def generate_stream(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, **keywords: Unpack[Keywords]
    ) -> Stream:
        """As `generate`, piece by piece. Closing or dropping the stream aborts what is unfinished."""
        check_keywords(keywords, Keywords.__annotations__, NEUTRAL)
        intake = self._open_engine().intake
        batch = read_prompts(prompts)
        each = options_for(len(batch), self._or_default(sampling_params), keywords)
        requests = []
        for index, (prompt, options) in enumerate(zip(batch, each, strict=True)):
            with naming_prompt(index, len(batch)):
                requests.append(intake.completion(prompt, options))
        self._constrain(requests, [*map(intake.completion_constraint, each)])
        stream = self._completions(requests, [prompt if isinstance(prompt, str) else None for prompt in batch])
        return with_progress(stream, requests, keywords.get("use_tqdm"))

    def chat_stream(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **keywords: Unpack[ChatKeywords],
    ) -> Stream:
        """As `chat`, piece by piece. Closing or dropping the stream aborts what is unfinished."""
        check_keywords(keywords, ChatKeywords.__annotations__, NEUTRAL_IN_A_CHAT)
        chats = [read_chat(chat, keywords) for chat in as_batch("messages", messages, Mapping)]
        new_turn = partial(self._open_engine().intake.turn, checked=True)
        turns = [*map(new_turn, chats, options_for(len(chats), self._or_default(sampling_params), keywords))]
        self._constrain([turn.request for turn in turns], [turn.constraint for turn in turns])
        return with_progress(self._answers(turns), [turn.request for turn in turns], keywords.get("use_tqdm"))

    def get_default_sampling_params(self, **changes: Any) -> SamplingParams:
        """What a call without `sampling_params` uses: the checkpoint's defaults. A change that is None is left out."""
        params = self._sampling.params(**changes)
        is_bounded = "max_tokens" in changes or params.max_tokens is not None
        return params if is_bounded else replace(params, max_tokens=SamplingParams.max_tokens)

    def get_tokenizer(self) -> LibraryTokenizer:
        return self._tokenizer

    def reset_prefix_cache(self, *, reset_connector: bool = False, **keywords: object) -> bool:
        """Forget the pool's cached blocks, and with `reset_connector` the tiers' too. True, as vLLM's is on success."""
        check_keywords(keywords, ["reset_connector"], {"reset_running_requests": (False,)})
        self._open_engine().reset_cache(tiers=reset_connector)
        return True

    def close(self) -> None:
        """Stop the engine and free the model's memory. Unfinished calls and later ones raise."""
        self._engine = None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _or_default(self, params: Params) -> Params:
        return self.get_default_sampling_params() if params is None else params

    def _open_engine(self) -> SharedEngine:
        if (engine := self._engine) is None:
            raise EngineDeadError(CLOSED)
        return engine

    def _constrain(self, requests: Sequence[Request], constraints: Sequence[Constraint | None]) -> None:
        compile_grammar = self._open_engine().intake.compile
        grammars = {constraint: compile_grammar(constraint) for constraint in set(constraints) if constraint}
        for request, constraint in zip(requests, constraints, strict=True):
            request.grammar = grammars[constraint].result() if constraint else None

    def _completions(self, requests: list[Request], texts: Sequence[str | None]) -> Stream:
        writer = self._new_writer(requests)
        with closing(self._open_engine().run(requests)) as deltas:
            for delta in deltas:
                update = writer.write(delta)
                update.prompt = texts[update.index]
                yield update

    def _answers(self, turns: Sequence[Turn]) -> Stream:
        engine = self._open_engine()
        requests = [turn.request for turn in turns]
        writer, readers = self._new_writer(requests), [*map(TurnReader, turns)]
        said: dict[int, list[Delta]] = {at: [] for at, turn in enumerate(turns) if engine.intake.wants_next_turn(turn)}
        with closing(engine.run(requests)) as deltas:
            for delta in deltas:
                update = writer.write(delta)
                if (index := update.index) in said:
                    said[index].append(delta)
                    if delta.finish_reason and (next_turn := engine.intake.next_turn(turns[index], said.pop(index))):
                        engine.start(next_turn)
                readers[index].split(update.outputs[0], delta.pieces)
                yield update
