"""result.json as typed values: one type for each command."""
