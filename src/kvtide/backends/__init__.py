"""Backends own the weights and the KV memory, and do the arithmetic of a step. They know no request."""
