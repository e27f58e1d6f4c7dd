from dataclasses import dataclass


@dataclass(frozen=True)
class Load:
    """What an engine holds at one moment."""

    running: int = 0
    waiting: int = 0
    pages: int = 0  # of the target's KV
    used_pages: int = 0  # that running requests hold
    cached_pages: int = 0  # that only the prefix cache holds, and that are evicted when needed
    preemptions: int = 0  # so far

    def __add__(self, other: "Load") -> "Load":
        return Load(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )
