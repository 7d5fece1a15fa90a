"""What the cache and the backends agree on."""
