"""Training EAGLE3 heads."""
