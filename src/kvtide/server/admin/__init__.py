"""The routes that operators use."""
