"""The commands that measure and fit."""
