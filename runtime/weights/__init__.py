"""Checkpoints: their files, their tensors' names, and each rank's shards."""
