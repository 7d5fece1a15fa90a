"""What the engine and the cache count and time. It decides nothing."""
