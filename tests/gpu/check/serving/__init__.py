"""Requests to an engine or a server, and the work that is timed with them."""
