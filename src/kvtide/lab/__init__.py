"""Tools that measure a server or a model."""
