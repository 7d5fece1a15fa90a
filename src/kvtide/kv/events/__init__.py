"""Tells cache-aware routers which prefixes the pool holds, in vLLM's KV events."""
