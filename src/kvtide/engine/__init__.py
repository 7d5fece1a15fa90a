"""The loop: requests in, scheduled steps through a backend, tokens out."""
