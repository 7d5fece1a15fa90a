"""Quantized safetensors, where several tensors together hold one matrix."""
