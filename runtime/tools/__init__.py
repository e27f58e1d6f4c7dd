"""What measures an engine, or breaks it on purpose."""
