"""kvtide: an LLM inference server built around its KV cache."""
