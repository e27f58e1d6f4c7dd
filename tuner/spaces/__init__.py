"""What can be searched, as pure functions."""
