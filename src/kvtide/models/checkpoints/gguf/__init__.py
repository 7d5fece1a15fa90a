"""GGUF, llama.cpp's format, shown as the config and the tensors that its converter started from."""
