"""The routes that clients of a model use."""
