"""The decoder on native kernels."""
