"""Made-up prompts that share their starts: a trace's, by its hash ids, and the synthetic workload's."""

import random
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.runtime.chat import values
from servetune.tuner.traffic.cells import bad_cell
from servetune.tuner.traffic.prompt import Prompt
from servetune.tuner.traffic.unused import FEW_HASH_IDS, REUSED_HASH_ID, Unused


def shared_tokens(name: str, count: int, vocab_size: int, seed: int) -> list[int]:
    """The same name always gives the same tokens, and fewer of them are the start of more."""
    return random.Random(f"{seed} {name}").choices(range(vocab_size), k=count)


class HashedBlocks:
    """The tokens that a trace's hash ids stand for."""

    def __init__(self, vocab_size: int, seed: int, unused: Unused) -> None:
        self._vocab_size, self._seed, self._unused = vocab_size, seed, unused
        self._lengths: dict[int | str, int] = {}
        self._tokens: dict[tuple[int | str, int], list[int]] = {}

    def start_of(self, prompt: Prompt, cell: Any, block: int, most: int) -> list[int]:
        """Up to `most` tokens. Only the last id may stand for fewer than `block`."""
        ids, length = _hash_ids(prompt, cell), prompt.content
        assert isinstance(length, int)
        if (len(ids) - 1) * block >= length:
            raise BadInput(
                f"{prompt.origin} has {len(ids)} hash_ids for {length} tokens, which is too many if each "
                f"stands for {block}. Set workload.hash_block to the tokens that one id stands for."
            )
        if len(ids) < length // block:
            self._unused.add(FEW_HASH_IDS, f"workload.hash_block={block}", prompt.number)
        tokens: list[int] = []
        for start, hash_id in zip(range(0, min(length, most), block), ids, strict=False):
            count = min(block, length - start)
            if self._lengths.setdefault(hash_id, count) != count:
                self._unused.add(REUSED_HASH_ID, str(hash_id), prompt.number)
            tokens += self._block(hash_id, min(count, most - start))
        return tokens

    def _block(self, hash_id: int | str, count: int) -> list[int]:
        if (hash_id, count) not in self._tokens:
            self._tokens[hash_id, count] = shared_tokens(f"id {hash_id}", count, self._vocab_size, self._seed)
        return self._tokens[hash_id, count]


def _hash_ids(prompt: Prompt, cell: Any) -> list[int | str]:
    try:
        ids = [
            int(each) if type(each) is float and each.is_integer() else each for each in values.items(cell)
        ]
        if not all(type(each) in (int, str) for each in ids):
            raise ValueError("is not a list of ids. Write one such as [0, 1, 2]")
    except ValueError as error:
        raise bad_cell(prompt.origin, "hash_ids", cell, error) from None
    return ids
