"""Who owns which KV page."""

from dataclasses import dataclass

# Never handed out: padding rows write here, so they need no special case in any kernel.
PADDING_PAGE = 0


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


@dataclass(frozen=True)
class Pool:
    pages: int  # numbered from 1
    page_size: int


class PageAllocator:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._free = list(range(pool.pages, PADDING_PAGE, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    def missing(self, owned: list[int], tokens: int) -> int:
        """How many more pages `owned` needs to hold `tokens`."""
        return max(pages_for(tokens, self.pool.page_size) - len(owned), 0)

    def grow(self, owned: list[int], tokens: int) -> bool:
        """Extends `owned` to hold `tokens`. If too few pages are free, takes none and returns False."""
        missing = self.missing(owned, tokens)
        if missing > len(self._free):
            return False
        owned.extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, owned: list[int]) -> None:
        self._free.extend(reversed(owned))
        owned.clear()
