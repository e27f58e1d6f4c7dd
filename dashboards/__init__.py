"""Stored results in, something to read out."""
