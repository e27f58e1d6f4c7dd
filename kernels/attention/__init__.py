"""Paged attention, dense and sparse."""
