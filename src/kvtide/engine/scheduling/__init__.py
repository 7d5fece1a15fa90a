"""Who holds blocks, and who computes how many tokens in a step."""
