"""What the rules for tiles need to know of a GPU. No torch here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 90 for an H100
    multiprocessors: int
    shared_bytes: int  # the most that one block may use
