"""Runs a file in OpenAI's batch format through the server's own routes, without a socket."""
