"""The config's sections, as frozen, typed values."""
