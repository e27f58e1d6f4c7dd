"""Optuna, behind ask and tell."""
