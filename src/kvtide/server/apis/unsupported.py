"""A field that changes a reply anywhere is never ignored: a route that does not read it refuses it."""

from collections.abc import Container, Mapping
from typing import Any

from kvtide.support.errors import InvalidRequestError

Neutral = Mapping[str, tuple[object, ...]]  # fields, each with the values at which it changes nothing

# Those that only some routes read.
ROUTE_FIELDS: Neutral = {
    **dict.fromkeys(("prompt", "messages", "input", "previous_response_id", "output_format"), ()),
    **dict.fromkeys(("tools", "logprob_token_ids", "stop_sequences"), ([],)),
    **dict.fromkeys(("echo", "add_special_tokens", "logprobs", "continue_final_message", "enable_thinking"), (False,)),
    **dict.fromkeys(("parallel_tool_calls", "add_generation_prompt", "include_reasoning"), (True,)),
    **dict.fromkeys(("chat_template_kwargs", "output_config"), ({},)),
    **dict.fromkeys(("system", "instructions"), ("", [])),
    "n": (1,),
    "top_logprobs": (0,),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
    "thinking": ({"type": "disabled"},),
    "reasoning": ({}, {"effort": "none"}),
    "reasoning_effort": ("none",),
}
_OF_KV_CACHE: Neutral = {"exact": (False,), "read_budget": (), "retention": (), "budget": ()}
# Those that no route reads: of OpenAI, Anthropic, vLLM and llama.cpp, or misplaced. A dot leads into an object.
UNSUPPORTED: Neutral = {
    **_OF_KV_CACHE,
    **dict.fromkeys(("functions", "documents", "bad_words", "logits_processors", "lora", "mcp_servers"), ([],)),
    **dict.fromkeys(("json_schema", "allowed_token_ids", "chat_template", "audio", "web_search_options"), ()),
    **dict.fromkeys(("moderation", "repetition_detection", "guided_whitespace_pattern", "structural_tag"), ()),
    **dict.fromkeys(("prompt_embeds", "prompt_logprobs", "truncate_prompt_tokens", "previous_input_messages"), ()),
    **dict.fromkeys(("conversation", "background_options", "container", "thread", "compaction"), ()),
    **dict.fromkeys(("suffix", "grammar"), ("",)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "watermarking", "background"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), (False,)),
    **dict.fromkeys(("length_penalty", "repeat_penalty", "typical_p", "best_of"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,)),
    "enable_response_messages": (False,),
    "function_call": ("none", "auto"),
    "n_predict": (-1,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "resumption": ({"type": "disabled"},),
    "vllm_xargs": ({},),
    "structured_outputs.whitespace_pattern": (),
    "structured_outputs.structural_tag": (),
    "structured_outputs.disable_any_whitespace": (False,),
    "structured_outputs.disable_additional_properties": (False,),
}
_ALL: Neutral = {**ROUTE_FIELDS, **UNSUPPORTED}


def refuse_unread(body: dict[str, Any], taken: Container[str]) -> None:
    for name, neutral in _ALL.items():
        outer, _, inner = name.partition(".")
        if (value := body.get(outer)) is None or name in taken:
            continue
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value is not None and value not in neutral and (name, value) != ("best_of", body.get("n")):
            raise unsupported(name, " on this route" * (name in ROUTE_FIELDS))


def unsupported(field: str, where: str = "") -> InvalidRequestError:
    where, remedy = (" outside kv_cache", "move it there") if field in _OF_KV_CACHE else (where, "leave it out")
    message = f"{field} is not supported{where}, and ignoring it would change the reply; {remedy}"
    return InvalidRequestError(message, field, "unsupported_parameter")
