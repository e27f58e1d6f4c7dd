"""Checking and timing kernels, alone and beside their peers."""
