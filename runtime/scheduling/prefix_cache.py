"""The pages that requests hold, and those that are kept for later requests with the same prefix.

The unit is a block: the pages of every pool that cover the same tokens. Its key is a digest of the request's
salt and of all tokens up to the block's end, and `lookahead` more. An EAGLE head needs one more, since its KV
at a position is made from the token after it. Without that, the text stays right and only acceptance falls.
"""

import hashlib
import math
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from servetune.runtime.scheduling.pages import PageAllocator, Pool
from servetune.runtime.scheduling.request import Request


@dataclass(eq=False)
class Block:
    key: bytes
    pages: list[list[int]]  # by pool
    references: int = 1


@dataclass(eq=False)
class Holding:
    """One request's pages. Those in `blocks` belong to the cache, and are never written again."""

    request: Request
    pages: list[list[int]]  # by pool
    room: int = 0  # tokens that they hold
    blocks: list[Block | None] = field(default_factory=list)  # None where the cache had a copy already
    keys: list[bytes] = field(default_factory=list)  # of its first blocks; they outlast a preemption


class PrefixCache:
    def __init__(self, pools: Sequence[Pool], lookahead: int | None) -> None:
        """With no `lookahead` nothing is cached, and this only hands out pages."""
        self.allocators = [PageAllocator(pool) for pool in pools]
        self.block_size = math.lcm(*(pool.page_size for pool in pools))
        self.blocks: dict[bytes, Block] = {}
        self.unused: OrderedDict[bytes, Block] = OrderedDict()  # that no request holds, the oldest first
        self._pages_per_block = [self.block_size // pool.page_size for pool in pools]
        self._lookahead = lookahead

    @property
    def unused_pages(self) -> int:
        """Of the first pool."""
        return len(self.unused) * self._pages_per_block[0]

    def holding_for(self, request: Request) -> Holding:
        return Holding(request, [[] for _ in self.allocators])

    def reuse(self, holding: Holding, most_tokens: int) -> int:
        """Starts an empty holding with the longest prefix that is cached, and returns its length."""
        for key in self._keys(holding, most_tokens):
            if (block := self.blocks.get(key)) is None:
                break
            block.references += 1
            self.unused.pop(key, None)
            holding.blocks.append(block)
            for owned, pages in zip(holding.pages, block.pages, strict=True):
                owned += pages
        holding.room = len(holding.blocks) * self.block_size
        return holding.room

    def grow(self, holding: Holding, tokens: int) -> bool:
        """Evicts as much as it takes. If all would be too little, it changes nothing and returns False."""
        by_pool = list(zip(self.allocators, holding.pages, self._pages_per_block, strict=True))
        evictions = max(math.ceil((a.missing(owned, tokens) - a.free) / each) for a, owned, each in by_pool)
        if evictions > len(self.unused):
            return False
        for _ in range(evictions):
            key, block = self.unused.popitem(last=False)
            del self.blocks[key]
            for allocator, pages in zip(self.allocators, block.pages, strict=True):
                allocator.release(pages)
        for allocator, owned, _ in by_pool:
            allocator.grow(owned, tokens)
        holding.room = min(len(owned) * allocator.pool.page_size for allocator, owned, _ in by_pool)
        return True

    def publish(self, holding: Holding, written_tokens: int) -> None:
        """Offers its full blocks to others. The steps that are planned so far write that many tokens' KV."""
        published = len(holding.blocks)
        if self._lookahead is None or written_tokens < (published + 1) * self.block_size:
            return
        for index, key in enumerate(self._keys(holding, written_tokens)[published:], published):
            if key in self.blocks:
                holding.blocks.append(None)
            else:
                self.blocks[key] = Block(key, self._pages_of(holding, index))
                holding.blocks.append(self.blocks[key])

    def release(self, holding: Holding) -> None:
        """From the last block to the first, so that a tail is evicted before the head that others share."""
        for allocator, owned, each in zip(self.allocators, holding.pages, self._pages_per_block, strict=True):
            allocator.release(owned[len(holding.blocks) * each :])
        for index, block in reversed(list(enumerate(holding.blocks))):
            if block is None:
                for allocator, pages in zip(self.allocators, self._pages_of(holding, index), strict=True):
                    allocator.release(pages)
                continue
            block.references -= 1
            if not block.references:
                self.unused[block.key] = block
        holding.pages, holding.blocks, holding.room = [[] for _ in self.allocators], [], 0

    def _pages_of(self, holding: Holding, index: int) -> list[list[int]]:
        by_pool = zip(holding.pages, self._pages_per_block, strict=True)
        return [owned[index * each : (index + 1) * each] for owned, each in by_pool]

    def _keys(self, holding: Holding, most_tokens: int) -> list[bytes]:
        """Of the blocks within `most_tokens` whose tokens have all reached the host."""
        if self._lookahead is None:
            return []
        request, keys, size = holding.request, holding.keys, self.block_size
        count = min(most_tokens, len(request.prompt) + len(request.output) - self._lookahead) // size
        for start in range(len(keys) * size, count * size, size):
            parent = keys[-1] if keys else hashlib.sha256(ascii(request.cache_salt).encode()).digest()
            tokens = array("q", request.tokens_between(start, start + size + self._lookahead))
            keys.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return keys[:count]
