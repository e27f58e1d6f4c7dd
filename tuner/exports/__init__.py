"""Configs that are written for use elsewhere."""
