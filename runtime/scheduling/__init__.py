"""Requests, pages and the scheduler. They hold no tensors."""
