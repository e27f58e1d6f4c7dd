"""Quantised number formats."""
