"""What the report of each kind of result says."""
