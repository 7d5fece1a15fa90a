"""DeepSeek-V3, and models of its design."""
