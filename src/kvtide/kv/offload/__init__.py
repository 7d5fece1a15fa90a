"""Blocks beyond the pool: the tiers as the cache sees them, warming and the overflow."""
