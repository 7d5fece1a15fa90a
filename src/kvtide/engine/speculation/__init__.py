"""Guesses at a sequence's next tokens, taken from text that has been seen before."""
