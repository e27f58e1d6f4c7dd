"""The highest arrival rate at which enough requests keep their latency limits."""
