"""A checkpoint's config and weights, and the decoder that every backend runs."""
