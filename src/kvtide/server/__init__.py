"""The HTTP server. Each API translates its request into a `reply.Job`, and all of them share the rest."""
