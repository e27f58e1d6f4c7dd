"""Deciding and recording: config, studies, metrics and tracking."""
