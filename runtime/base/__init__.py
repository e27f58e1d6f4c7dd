"""What every layer may raise."""
