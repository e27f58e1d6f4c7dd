"""What every kernel's launcher shares."""
