"""Stored results in, something to read out. Of the tuner, this sees only the types of results."""
