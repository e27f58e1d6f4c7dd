"""Drafters and their checkpoints."""
