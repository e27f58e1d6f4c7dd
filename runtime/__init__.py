"""The serving engine. It needs nothing of the tuner."""
