"""Drafters, their checkpoints and their training."""
