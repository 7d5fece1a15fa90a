"""The decoder in PyTorch: Triton kernels on an NVIDIA GPU, or plain operations on a CPU. See docs/guides/gpu.md."""
