"""Who owns which KV page. A page id means the same page in every KV group."""

# Never handed out: padding rows write here, so they need no special case in any kernel.
PADDING_PAGE = 0


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


class PageAllocator:
    """Hands out pages 1 to `capacity`."""

    def __init__(self, capacity: int, page_size: int) -> None:
        self.capacity = capacity
        self.page_size = page_size
        self._free = list(range(capacity, PADDING_PAGE, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, owned: list[int], tokens: int) -> bool:
        """Extends `owned` to hold `tokens`. If too few pages are free, takes none and returns False."""
        missing = pages_for(tokens, self.page_size) - len(owned)
        if missing > len(self._free):
            return False
        owned.extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, owned: list[int]) -> None:
        self._free.extend(reversed(owned))
        owned.clear()
