"""Sequences that drop rows."""
