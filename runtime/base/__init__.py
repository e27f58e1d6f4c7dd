"""What every layer may raise or warn of."""
