"""What leaves the pool, and the estimates behind it."""
