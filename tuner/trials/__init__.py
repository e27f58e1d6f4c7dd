"""The values that cross layers."""
