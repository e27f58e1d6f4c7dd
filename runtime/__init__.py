"""Serving: requests, pages, scheduler, graphs and the engine."""
