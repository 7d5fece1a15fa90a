"""What programs written for vLLM use of transformers' tokenizer, which kvtide does not depend on."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from kvtide.text.tokenizer import Tokenizer


class Encoding(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class LibraryTokenizer:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size  # the model's, which may be padded
        self.bos_token, self.eos_token, self.pad_token = names = [
            tokenizer.named_tokens.get(f"{kind}_token") for kind in ("bos", "eos", "pad")
        ]
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (self._id_of(name) for name in names)

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        if isinstance(text, str):
            return Encoding(input_ids=self.encode(text, add_special_tokens))
        return Encoding(input_ids=[self.encode(one, add_special_tokens) for one in text])

    def __len__(self) -> int:
        return self._num_tokens

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str | None]:
        return [*map(self._tokenizer.piece, self.encode(text, add_special_tokens))]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | list[str | None] | None:
        piece = self._tokenizer.piece
        return [*map(piece, map(int, ids))] if isinstance(ids, Iterable) else piece(int(ids))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        return self._tokenizer.decode(map(int, ids), skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        return self._id_of(tokens) if isinstance(tokens, str) else [*map(self._id_of, tokens)]

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str | list[Any]:
        """Of one conversation or a list of them. Other keywords, such as `tools`, go to the template."""
        for name in ("return_dict", "return_tensors", "padding", "truncation", "chat_template"):
            if variables.pop(name, None):
                raise TypeError(f"apply_chat_template has no {name}; use transformers' AutoTokenizer for that")

        def apply(messages: Sequence[Mapping[str, Any]]) -> str | list[int]:
            text = self._tokenizer.render_chat(
                messages,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_kwargs=variables,
            )
            return self.encode(text, add_special_tokens=False) if tokenize else text

        is_batch = conversation and not isinstance(conversation[0], Mapping)
        return [*map(apply, conversation)] if is_batch else apply(conversation)

    @cached_property
    def _num_tokens(self) -> int:
        ids = {*range(self._vocab_size), *self._tokenizer.added_ids.values()}
        return sum(self._tokenizer.piece(token) is not None for token in ids)

    def _id_of(self, token: str | None) -> int | None:
        return None if token is None else self._tokenizer.token_id(token)
