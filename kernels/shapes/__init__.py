"""The sizes and formats of what a kernel multiplies. No torch here."""
