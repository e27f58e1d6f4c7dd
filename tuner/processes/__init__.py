"""Child processes: starting them, calling them under a deadline, and locking their GPUs."""
