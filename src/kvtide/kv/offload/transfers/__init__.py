"""Moves blocks between the pool and the tiers, on threads of its own. `kvtide.kv.offload.offloader` is its one door."""
