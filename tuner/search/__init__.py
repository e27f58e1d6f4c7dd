"""Searches: what to try next, and what wins."""
