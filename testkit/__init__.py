"""What tests/ and benchmarks/ both use. Neither imports the other, and this imports neither."""
