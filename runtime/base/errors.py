class BadInput(Exception):
    """Something that the user can mend. The message names the key or file, and the mend."""


class PeerLost(Exception):
    """Another rank is gone. Whoever started it knows why."""

    WORDS = "the ranks lost touch"
