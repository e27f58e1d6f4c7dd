class BadInput(Exception):
    """Something that the user can mend. The message names the key or file, and the mend."""
