"""Text to tokens and back: the tokenizer, the chat template, incremental decoding and stop strings."""
